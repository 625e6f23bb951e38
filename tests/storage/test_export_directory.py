"""Cleanup of an export's staging directories."""

import pytest

from keras_resnet.storage import export_directory


@pytest.mark.parametrize("name", [".partial-notes", ".partial-" + "0" * 32])
def test_staging_keeps_a_user_directory_with_a_similar_name(name, tmp_path):
    (tmp_path / name).mkdir()
    paths = [tmp_path / name / "notes.txt", tmp_path / f"{name}.lock"]
    for path in paths:
        path.write_text("user content")
    with export_directory.create_staging_path(tmp_path):
        pass
    assert [path.read_text() for path in paths] == ["user content"] * 2
