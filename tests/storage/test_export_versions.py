"""Version numbering and staging directories of SavedModel exports."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import start_python, wait_for_process

from keras_resnet.storage import export_directory

KILL_WHILE_STAGING_SCRIPT = """
import os
import sys
from pathlib import Path

from keras_resnet.storage import export_directory

with export_directory.create_staging_path(Path(sys.argv[1])) as staging_path:
    staging_path.mkdir()
    os.kill(os.getpid(), int(sys.argv[2]))
"""


def test_concurrent_exports_get_consecutive_versions(tmp_path):
    (tmp_path / "007").mkdir()

    def publish_export(export_id):
        metadata = {"kind": "detector", "precision": "", "classes": [export_id]}
        with export_directory.create_staging_path(tmp_path) as staging_path:
            return export_directory.publish_version(staging_path, tmp_path, metadata)

    with ThreadPoolExecutor(4) as executor:
        version_directories = list(executor.map(publish_export, range(8)))

    assert sorted(int(path.name) for path in version_directories) == list(range(8, 16))
    export_ids = [export_directory.read_export_metadata(path)["classes"][0] for path in version_directories]
    assert export_ids == list(range(8))


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_only_stale_staging_directories_are_removed(signal_number, tmp_path):
    with export_directory.create_staging_path(tmp_path) as active_path:
        active_path.mkdir()
        process = start_python("-c", KILL_WHILE_STAGING_SCRIPT, tmp_path, int(signal_number))
        wait_for_process(process, -signal_number)
        assert len(list(tmp_path.glob("*/model"))) == 2
        with export_directory.create_staging_path(tmp_path):
            assert list(tmp_path.glob("*/model")) == [active_path]
    assert not list(tmp_path.iterdir())
