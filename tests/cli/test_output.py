"""Formatting of command results."""

import re
import shlex

import pytest
from prediction_helpers import run_command

from keras_resnet.cli import output


def test_table_escapes_control_characters():
    assert output.format_table([{"class": "é\x1b[2J\nb\x9b"}]) == "class\n" + r"é\x1b[2J\nb\x9b"


def test_inspect_prints_class_counts_by_split(image_directory, capsys):
    assert run_command("inspect", "--data", image_directory) == 0
    assert re.search(r"green +16 +5", capsys.readouterr().out)


@pytest.mark.slow
def test_docker_command_quotes_the_export_path(classifier_run, tmp_path, capsys):
    export_root = tmp_path / "it's $(a), b"
    assert run_command("export", classifier_run, "--to", export_root) == 0
    docker_command = next(line for line in capsys.readouterr().out.splitlines() if "docker run" in line)
    arguments = shlex.split(docker_command)
    mount = arguments[arguments.index("--mount") + 1]
    assert mount == f'type=bind,"source={export_root}",target=/models/it_s___a___b,readonly'


def test_inspection_text_is_short_with_thousands_of_classes_and_problems():
    class_names = [f"{index} " + "long " * 100 for index in range(5000)]
    skipped = [f"Skipped /data/{index}.jpg: empty" for index in range(3000)]
    summary = {
        "data": "/data",
        "format": "table",
        "task": "multi_label",
        "splits": {"train": 9},
        "channels": 4,
    }
    summary |= {
        "by_class": {"train": dict.fromkeys(class_names, 1)},
        "problems": [*skipped, "A rare problem."],
    }
    lines = output.format_inspection(summary).splitlines()
    assert len(lines) < 100
    assert max(map(len, lines)) < 80
    assert "channels 4" in lines
    assert lines[-2:] == ["A rare problem.", "and 2971 more, which --json lists"]


def test_serving_query_of_a_multi_band_export_sends_a_tiff(tmp_path):
    metadata = {"kind": "classifier", "precision": "float32", "server_needs": "TF Serving"}
    metadata["preprocessing"] = {"value_range": [[0, 1000]] * 4}
    commands = output.format_serving_commands(tmp_path / "1", metadata)
    assert "base64 < image.tif" in commands
    assert "[batch, height, width, 4]" in commands
