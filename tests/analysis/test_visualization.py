"""Drawing detections on an image."""

import pytest
from helpers import make_image

from keras_resnet.analysis.visualization import draw_boxes


def draw_labeled_box(class_name):
    row = {"boxes": [[0, 0, 90, 60]], "indices": [0], "scores": [0.9], "classes": [class_name]}
    return draw_boxes(make_image(), row)


@pytest.mark.parametrize(
    ("class_name", "transliteration"), [("Größe", "Grosse"), ("кот", "kot"), ("蚂蚁", "MaYi")]
)
def test_non_ascii_class_name_is_transliterated(class_name, transliteration):
    image = draw_labeled_box(class_name)
    assert image == draw_labeled_box(transliteration)
    assert image != draw_labeled_box("x")
