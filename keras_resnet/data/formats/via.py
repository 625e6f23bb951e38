"""VGG Image Annotator (VIA) 1 and 2: an exported JSON file or a project file for each split."""

from dataclasses import replace
from typing import Any

from keras_resnet.data.formats import annotation_io, box_labels, outlines, split_files
from keras_resnet.data.formats.annotation_io import parse_class_name, parse_coordinates
from keras_resnet.data.formats.box_labels import AnnotatedImage, GroundTruthBox
from keras_resnet.data.formats.candidates import DataFlags, DatasetCandidate, ScanContext
from keras_resnet.data.manifest import Manifest
from keras_resnet.utils.errors import InputError, format_truncated

_DEFAULT_CLASS_NAME = "object"


def _is_via_file(file: str) -> bool:
    return annotation_io.has_prefix_match(
        file, rb'"(_via_img_metadata|shape_attributes|file_attributes)"\s*:', 2**16
    )


def _parse_polygon(shape: dict[str, Any], location: str) -> list[float]:
    def parse_values(*keys: str) -> list[float]:
        return parse_coordinates((shape[key] for key in keys), location)

    match shape["name"]:
        case "rect":
            return outlines.make_rectangle(
                *box_labels.convert_coco_box(*parse_values("x", "y", "width", "height"))
            )
        case "circle":
            return outlines.make_ellipse(*parse_values("cx", "cy", "r", "r"))
        case "ellipse":
            radians = annotation_io.parse_coordinate(shape.get("theta", 0), location)
            x, y, x_radius, y_radius = parse_values("cx", "cy", "rx", "ry")
            return outlines.make_ellipse(x, y, x_radius, y_radius, radians)
        case "point":
            return parse_values("cx", "cy")
        case "polygon" | "polyline":
            points = zip(shape["all_points_x"], shape["all_points_y"], strict=True)
            return parse_coordinates((value for point in points for value in point), location)
    raise InputError(f"{location} has the shape {shape['name']!r}, which VIA does not define.")


def _parse_attributes(region: dict[str, Any]) -> dict[str, list[str]]:
    """Returns the values of each attribute that is set. A checkbox attribute may have several."""
    attributes = {}
    for key, value in (region.get("region_attributes") or {}).items():
        options = [option for option in value if value[option]] if isinstance(value, dict) else [value]
        if names := [name for option in options if (name := parse_class_name(option))]:
            attributes[key] = names
    return attributes


def _parse_region(region: dict[str, Any], class_attribute: str | None, location: str) -> GroundTruthBox:
    names = _parse_attributes(region).get(class_attribute, []) if class_attribute else [_DEFAULT_CLASS_NAME]
    if len(names) != 1:
        raise InputError(f"{location} needs one class in its attribute {class_attribute!r}, but has {names}.")
    shape = region["shape_attributes"]
    polygon = _parse_polygon(shape, location)
    # VIA gives points and open lines no width, so they have no mask.
    has_area = shape["name"] != "point" and (shape["name"] != "polyline" or polygon[:2] == polygon[-2:])
    box = box_labels.compute_bounding_box(polygon)
    return GroundTruthBox(names[0], box, location, segmentation=[polygon] if has_area else None)


def _read_regions(file: str) -> list[tuple[str, list[dict[str, Any]]]]:
    """Returns each image's name and regions. VIA 1 stores the regions in a mapping, and VIA 2 in a list."""
    content = annotation_io.read_json(file)
    with annotation_io.report_invalid_structure(file, "VIA JSON"):
        entries = content if isinstance(content, list) else content.get("_via_img_metadata", content).values()
        images = [(str(entry["filename"]), entry["regions"]) for entry in entries]
        return [
            (name, list(regions.values() if isinstance(regions, dict) else regions))
            for name, regions in images
        ]


def _list_attributes(images: list[tuple[str, list[dict[str, Any]]]], file: str) -> list[str]:
    """Returns the names of the attributes that are set in any region."""
    with annotation_io.report_invalid_structure(file, "VIA JSON"):
        return list(
            dict.fromkeys(
                key for _, regions in images for region in regions for key in _parse_attributes(region)
            )
        )


def _read_split(scan: ScanContext, file: str) -> Manifest:
    images = _read_regions(file)
    attributes = _list_attributes(images, file)
    if len(attributes) > 1 and not scan.options.label_column:
        raise InputError(
            f"The regions in {file} have the attributes {format_truncated(attributes)}. "
            "Name the one with the class in --label_column."
        )
    class_attribute = scan.options.label_column or next(iter(attributes), None)
    samples = []
    with annotation_io.report_invalid_structure(file, "VIA JSON"):
        for name, regions in images:
            objects = [
                _parse_region(region, class_attribute, f"{file}, {name}, region {number}")
                for number, region in enumerate(regions, 1)
            ]
            samples.append(AnnotatedImage(name, objects, (0, 0)))
    return box_labels.build_detection_manifest(*split_files.resolve_samples(scan, file, samples))


def find_candidates(scan: ScanContext) -> list[DatasetCandidate]:
    """Returns the VIA datasets in the tree."""
    json_files = (file for node in scan.tree.directories for file in split_files.list_json_files(scan, node))
    files = list(filter(_is_via_file, json_files))

    def list_alternatives() -> list[DataFlags]:
        try:
            return [{"label_column": name} for name in _list_attributes(_read_regions(files[0]), files[0])]
        except InputError:
            return []

    candidates = split_files.build_candidates(scan, "via", files, _read_split)
    return [replace(candidate, list_alternatives=list_alternatives) for candidate in candidates]
