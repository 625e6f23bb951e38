"""Logging to standard error."""

from keras_resnet.utils import console


def test_log_escapes_control_characters(capsys):
    name, escaped_name = "é\x1b[2J\nb\x9b", r"é\x1b[2J\nb\x9b"
    console.log_skipped({name: "corrupt"})
    assert capsys.readouterr().err == f"Skipped {escaped_name}: corrupt\n"
