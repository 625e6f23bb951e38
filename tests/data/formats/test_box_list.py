"""Tests for the reader of keras-yolo3's box lists."""

import pytest
from layouts import DEFAULT_OBJECTS, read_labels, write_file, write_images

from keras_resnet import InputError


def write_box_list(root, boxes):
    write_images(root, 2, "photo {}.jpg")
    write_file(root / "_classes.txt", "dog\ncat\n")
    write_file(root / "_annotations.txt", f"photo 0.jpg\nphoto 1.jpg 12,16,48,40,1 {boxes}\n")


def test_boxes_are_corners_with_a_class_index(tmp_path):
    write_box_list(tmp_path, "1,2,30.5,40,0")
    assert read_labels(tmp_path) == [[], [*DEFAULT_OBJECTS, ("dog", (1, 2, 30.5, 40))]]


@pytest.mark.parametrize(
    ("boxes", "message"),
    [("1,2,3,4,2", "has class 2"), ("1,2,3,4", "needs each box"), ("9,9,3,4,0", "x0 <= x1")],
)
def test_invalid_box_error_has_its_line_number(boxes, message, tmp_path):
    write_box_list(tmp_path, boxes)
    with pytest.raises(InputError, match=f"line 2 .*{message}"):
        read_labels(tmp_path)
