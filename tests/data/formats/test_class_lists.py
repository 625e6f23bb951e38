"""Tests for the parser of class lists."""

import pytest

from keras_resnet import InputError
from keras_resnet.data.formats.class_lists import parse_class_list


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["# classes", "road", "#"], {0: "road", 1: "#"}),
        (["__ignore__", "_background_", "road"], {0: "_background_", 1: "road"}),
        (["2 pond", "1 dirt road"], {1: "dirt road", 2: "pond"}),
        (["2: pond", "1,road"], {1: "road", 2: "pond"}),
        (["pond: 2", "road\t1"], {1: "road", 2: "pond"}),
        (["pond 2", "sky 0", "dirt road 1"], {0: "sky", 1: "dirt road", 2: "pond"}),
        (["boeing 747", "airbus 320"], {0: "boeing 747", 1: "airbus 320"}),
        (["10 euro", "20 euro"], {0: "10 euro", 1: "20 euro"}),
        (["type 2", "7"], {0: "type 2", 1: "7"}),
    ],
)
def test_class_list_is_parsed(lines, expected):
    assert list(parse_class_list(lines, "classes.txt").items()) == list(expected.items())


def test_first_line_without_an_index_is_rejected():
    with pytest.raises(InputError, match="every line but 'id name'"):
        parse_class_list(["id name", "1 road", "2 pond"], "classes.txt")
