"""Training Faster R-CNN: the C4 neck on several replicas, and overfitting COCO images."""

import itertools
import json
import shutil
import signal

import numpy as np
import pytest
from helpers import format_voc_xml, interrupt_after_steps, read_run_history, require_weights

import keras_resnet as kr
from keras_resnet.cli import main

pytestmark = pytest.mark.slow


def read_stem_kernel(run_directory):
    return kr.load(run_directory).backbone.get_layer("conv1").get_weights()[0]


def test_c4_run_from_an_exported_backbone_resumes_on_two_replicas(
    detector_run, detection_directory, tmp_path, monkeypatch, capsys
):
    data_directory = shutil.copytree(detection_directory, tmp_path / "data")
    # One image has no objects, and another has more objects than sampled regions.
    dense_objects = [("red", x, y, x + 4, y + 4) for x in range(1, 90, 5) for y in range(1, 60, 5)]
    (data_directory / "Annotations" / "0.xml").write_text(format_voc_xml([]))
    (data_directory / "Annotations" / "1.xml").write_text(format_voc_xml(dense_objects))
    run_directory, backbone_directory = tmp_path / "run", tmp_path / "backbone"
    kr.export(detector_run, backbone_directory, backbone=True)
    command = [
        "train",
        f"--data={data_directory}",
        f"--run_dir={run_directory}",
        f"--backbone={backbone_directory}",
    ]
    command += ["--neck=c4", "--cpu_replicas=2", "--epochs=4", "--image_size=64", "--set=detector.regions=16"]

    interrupt_after_steps(monkeypatch, {3: signal.SIGTERM})
    with pytest.raises(SystemExit):
        main.run_cli(command)
    assert main.run_cli(command) == 0

    assert "Resuming" in capsys.readouterr().err
    losses = [row["loss"] for row in read_run_history(run_directory)]
    assert len(losses) == 4
    assert losses[-1] < losses[0]
    np.testing.assert_array_equal(read_stem_kernel(run_directory), read_stem_kernel(detector_run))


def write_coco_split(source_directory, root, split_name, image_indices, copy_count=1):
    """Writes a COCO split with `copy_count` symlinks to each selected image, and returns its annotation file."""
    source = json.loads((source_directory / "annotations" / "instances_train2017.json").read_text())
    (root / split_name).mkdir(parents=True)
    images, annotations = [], []
    for image_index, copy_index in itertools.product(image_indices, range(copy_count)):
        image = source["images"][image_index]
        file_name, image_id = f"{copy_index}-{image['file_name']}", 100 * image["id"] + copy_index
        (root / split_name / file_name).symlink_to(source_directory / "train2017" / image["file_name"])
        images.append(image | {"id": image_id, "file_name": file_name})
        annotations += [
            annotation | {"image_id": image_id}
            for annotation in source["annotations"]
            if annotation["image_id"] == image["id"]
        ]
    annotation_path = root / f"instances_{split_name}.json"
    annotation_path.write_text(json.dumps(source | {"images": images, "annotations": annotations}))
    return annotation_path


def compute_pycocotools_metrics(annotation_path, results_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    ground_truth = COCO(annotation_path)
    ground_truth.dataset.setdefault("info", {})
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(results_path)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return {"ap": evaluator.stats[0], "ap50": evaluator.stats[1]}


def test_detector_overfits_four_coco_images(archive_extractor, tmp_path):
    """pycocotools scores the results file too, which verifies its category IDs."""
    require_weights("resnet18.a1_in1k")
    coco_directory = archive_extractor("coco-sample")
    train_directory, eval_directory, run_directory = tmp_path / "data", tmp_path / "eval", tmp_path / "run"
    # Copies make an epoch longer, which reduces the number of validation passes.
    write_coco_split(coco_directory, train_directory, "train", range(4), copy_count=40)
    write_coco_split(coco_directory, train_directory, "val", [4])
    annotation_path = write_coco_split(coco_directory, eval_directory, "val", range(4))
    no_augmentation = {"augment.flip": False, "augment.zoom": 0.0, "augment.lighting": 0.0}
    # `keep_best` would select an epoch by the unrelated validation image.
    kr.train(train_directory, run_directory, epochs=3, image_size=192, keep_best=False, **no_augmentation)

    results_path = run_directory / "results.json"
    metrics = kr.evaluate(run_directory, eval_directory, split="val", coco_results=results_path)

    expected = compute_pycocotools_metrics(annotation_path, results_path)
    assert metrics["ap50"] > 0.9
    assert metrics["ap50"] == pytest.approx(expected["ap50"], abs=0.005)
    assert metrics["ap"] == pytest.approx(expected["ap"], abs=0.005)
