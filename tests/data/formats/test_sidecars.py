"""Tests for datasets of annotation files that a path pattern paired with images."""

import pytest
from layouts import write_file, write_images, write_labelme_file, write_voc_file, write_yolo_file

from keras_resnet.data.formats import labelme, voc, yolo
from keras_resnet.data.formats.candidates import DataOptions, ImageLabelPair, ScanContext
from keras_resnet.data.formats.file_tree import DirectoryTree


@pytest.mark.parametrize(
    ("module", "write_label", "expected"),
    [
        (voc, write_voc_file, [["cat", "cat"]]),
        (labelme, write_labelme_file, [["cat", "cat"]]),
        (yolo, write_yolo_file, [["cat", "cat"], []]),
    ],
)
def test_paired_label_files_are_merged(module, write_label, expected, tmp_path):
    labeled, unlabeled = map(str, write_images(tmp_path / "photos", 2))
    label_files = {str(write_label(tmp_path / "boxes" / name)): "" for name in ("left", "right")}
    write_file(tmp_path / "classes.txt", "cat")
    pairs = [ImageLabelPair(labeled, label_files, "train"), ImageLabelPair(unlabeled, {}, "train")]
    candidate = module.build_paired_candidate(ScanContext(DirectoryTree(tmp_path), DataOptions()), pairs)
    assert [
        [item.name for item in sample.objects] for sample in candidate.splits["train"]().labels
    ] == expected
    assert set(candidate.label_files) >= label_files.keys()
