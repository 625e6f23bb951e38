"""Flags that name an output path reject URLs."""

import pytest

from keras_resnet.cli.main import run_cli


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("export net.keras", "--to"),
        ("predict net.keras x.jpg", "--draw"),
        ("predict net.keras x.jpg", "--explain"),
        ("report run", "--to"),
        ("quickstart", "--run_dir"),
        ("experiment shortcuts --data x", "--run_dir"),
    ],
)
def test_url_is_rejected_as_an_output_path(command, flag, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run_cli([*command.split(), flag, "nowhere://bucket/x"]) == 1
    assert f"{flag} must be a local path" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
