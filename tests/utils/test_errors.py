"""The text of input errors."""

from keras_resnet.utils.errors import InputError


def test_input_error_escapes_control_characters_except_line_breaks():
    assert str(InputError("a\x1b\nb")) == "a\\x1b\nb"
