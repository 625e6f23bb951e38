"""Tests for the Pascal VOC XML reader."""

import pytest
from helpers import encode_image, encode_with_orientation, format_voc_xml, make_image
from layouts import (
    DEFAULT_BOX,
    DEFAULT_OBJECTS,
    open_detection_split,
    read_labels,
    read_labels_by_split,
    read_objects,
    write_file,
    write_image,
    write_images,
    write_voc_file,
)

from keras_resnet import InputError
from keras_resnet.api.inspect import inspect_dataset

# VOC coordinates are 1-based and inclusive. Parsed boxes are 0-based and half-open.
VOC_OBJECTS = [("cat", 11, 21, 40, 50)]
EXPECTED_OBJECTS = [("cat", (10, 20, 40, 50))]
VALID_XML = format_voc_xml(VOC_OBJECTS)
PART_XML = (
    "<part><name>ear</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
)
XML_VARIANTS = {
    "standard": VALID_XML,
    "whitespace": VALID_XML.replace(">11<", ">\r\n 11.0 <").replace(">cat<", "> cat\n<"),
    "byte_order_mark": "\ufeff" + VALID_XML,
    "utf_16": ('<?xml version="1.0" encoding="UTF-16"?>' + VALID_XML).encode("utf-16"),
    "namespace": VALID_XML.replace("<annotation>", '<annotation xmlns="urn:tool">'),
    "nested_part": VALID_XML.replace("<bndbox>", PART_XML + "<bndbox>"),
    "stale_metadata": format_voc_xml(VOC_OBJECTS, image_size=(0, 0), filename=r"C:\old\name.png"),
    "incorrect_size": format_voc_xml(VOC_OBJECTS, image_size=(500, 375)),
    "swapped_corners": format_voc_xml([("cat", 40, 50, 11, 21)]),
}


def write_voc_dataset(root, xml, image=None, xml_directory="Annotations", image_directory="JPEGImages"):
    write_file(root / xml_directory / "a b.xml", xml)
    write_file(root / image_directory / "a b.JPG", image or encode_image(make_image()))


@pytest.mark.parametrize("variant", XML_VARIANTS)
def test_xml_variant_is_parsed(variant, tmp_path):
    write_voc_dataset(tmp_path, XML_VARIANTS[variant])
    assert read_objects(tmp_path) == EXPECTED_OBJECTS


def test_declared_encoding_is_used(tmp_path):
    xml_path = write_voc_file(write_image(tmp_path / "a.jpg"), "猫")
    write_file(xml_path, ('<?xml version="1.0" encoding="GBK"?>' + xml_path.read_text()).encode("gbk"))
    assert read_labels_by_split(tmp_path) == {"all": {"a.jpg": [("猫", DEFAULT_BOX)]}}


@pytest.mark.parametrize(
    ("xml_directory", "image_directory"),
    [
        ("annotations", "jpegimages"),
        ("", ""),
        ("valid", "valid"),
        ("VOCdevkit/VOC2007/Annotations", "VOCdevkit/VOC2007/JPEGImages"),
    ],
)
def test_directory_layout_is_detected(xml_directory, image_directory, tmp_path):
    write_voc_dataset(tmp_path, VALID_XML, xml_directory=xml_directory, image_directory=image_directory)
    assert read_objects(tmp_path) == EXPECTED_OBJECTS


@pytest.mark.parametrize(
    ("orientation", "declared_size", "box"),
    [
        (6, (96, 64), (11, 21, 40, 50)),
        (5, (64, 96), (21, 11, 50, 40)),
        (6, (64, 96), (21, 57, 50, 86)),
        (7, (64, 96), (15, 57, 44, 86)),
        (8, (64, 96), (15, 11, 44, 40)),
    ],
)
def test_boxes_are_mapped_to_the_exif_orientation(orientation, declared_size, box, tmp_path):
    """`declared_size` indicates whether `box` refers to the stored pixels or to the oriented 96x64 image."""
    image = encode_with_orientation(make_image(), orientation)
    write_voc_dataset(tmp_path, format_voc_xml([("cat", *box)], declared_size), image)
    assert read_objects(tmp_path) == EXPECTED_OBJECTS


def test_xmp_orientation_is_ignored(tmp_path):
    xmp = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'
    write_voc_file(write_file(tmp_path / "a.jpg", encode_image(make_image(), xmp=xmp)))
    assert read_labels_by_split(tmp_path) == {"all": {"a.jpg": DEFAULT_OBJECTS}}


@pytest.fixture
def out_of_bounds_dataset(tmp_path):
    objects = [("cat", -5, 21, 120, 50), ("dog", 7, 7, 7, 7), ("dog", 200, 1, 220, 9)]
    write_voc_dataset(tmp_path, format_voc_xml(objects))
    return tmp_path


def test_boxes_are_clipped_to_the_image(out_of_bounds_dataset):
    assert read_objects(out_of_bounds_dataset) == [("cat", (0, 20, 96, 50))]


def test_empty_boxes_are_reported(out_of_bounds_dataset):
    locations = open_detection_split(out_of_bounds_dataset).left_out
    objects = [location.rpartition(".xml, ")[2] for location in locations]
    assert objects == ["object 2 (dog)", "object 3 (dog)"]


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (VALID_XML.replace(">11<", ">11,5<"), r"a b.xml, object 1, <xmin>: '11,5'"),
        (VALID_XML.replace("<name>cat</name>", ""), "a b.xml, object 1 needs a <name>"),
        (VALID_XML[:-9], "a b.xml is not well-formed"),
        ('<!DOCTYPE annotation [<!ENTITY e "cat">]>' + VALID_XML.replace("cat", "&e;"), "not expanded"),
        (
            format_voc_xml([("cat", 110, 210, 400, 500)], image_size=(960, 640)),
            "says 960x640, and the boxes do not fit",
        ),
    ],
    ids=["decimal_comma", "missing_name", "truncated", "entity", "resized_image"],
)
def test_invalid_xml_is_rejected(xml, message, tmp_path):
    write_voc_dataset(tmp_path, xml)
    with pytest.raises(InputError, match=message):
        read_objects(tmp_path)


def write_objects(root, *objects):
    """Writes one image for each of `objects`, which are the XML content of an <object> element."""
    for path, content in zip(write_images(root, len(objects)), objects, strict=True):
        write_file(path.with_suffix(".xml"), f"<annotation><object>{content}</object></annotation>")


def format_elements(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())


BOX_ELEMENTS = format_elements(xmin=13, ymin=17, xmax=48, ymax=40)


@pytest.mark.parametrize(
    "geometry",
    [
        {"robndbox": format_elements(cx=30, cy=28, w=24, h=36, angle=1.5707963)},
        {"polygon": format_elements(x1=12, y1=16, x2=48, y2=20, x3=20, y3=40)},
        {
            "bndbox": format_elements(xmin=19, ymin=11, xmax=42, ymax=46),
            "attributes": format_elements(attribute=format_elements(name="rotation", value=90)),
        },
    ],
    ids=["robndbox", "polygon", "cvat_rotation"],
)
def test_outline_gives_its_enclosing_box(geometry, tmp_path):
    write_objects(tmp_path, format_elements(name="cat", **geometry))
    assert read_labels(tmp_path) == [DEFAULT_OBJECTS]


def test_object_without_a_box_marks_an_empty_image(tmp_path):
    write_objects(tmp_path, format_elements(name="cat", bndbox=BOX_ELEMENTS), format_elements(name="none"))
    assert read_labels(tmp_path) == [DEFAULT_OBJECTS, []]
    assert inspect_dataset(tmp_path)["classes"] == ["cat"]


@pytest.mark.parametrize(
    ("elements", "message"),
    [({}, "one <bndbox>"), ({"bndbox": BOX_ELEMENTS, "angle": 30}, "has the angle 30")],
)
def test_object_with_an_unknown_extent_is_rejected(elements, message, tmp_path):
    write_objects(
        tmp_path, format_elements(name="cat", bndbox=BOX_ELEMENTS), format_elements(name="cat", **elements)
    )
    with pytest.raises(InputError, match=f"1.xml, object 1.* {message}"):
        read_labels(tmp_path)
