"""The runs and models that earlier releases wrote, for tests that need not train new ones."""

import tarfile

from helpers import REPOSITORY_ROOT


def _extract_archive(name, directory):
    with tarfile.open(REPOSITORY_ROOT / "tests" / "stored" / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")


def extract_stored_models(directory):
    """Extracts a trained detector and a segmenter in format 2."""
    _extract_archive("format-2-further-kinds", directory)


def extract_format_1_files(directory):
    """Extracts the runs, models and exports of the first release."""
    _extract_archive("format-1", directory)
