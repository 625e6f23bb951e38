"""Resolution of a builder's `weights` argument: Hub checkpoints, timm configs and run directories."""

import re
import shutil
from unittest import mock

import huggingface_hub.constants
import pytest
from helpers import SMALL_MODEL_OPTIONS, require_weights, start_python, wait_for_process
from model_helpers import assert_weights_copied

import keras_resnet
from keras_resnet.config.pretrained_weights import CHECKPOINT_REVISIONS
from keras_resnet.models.weights.sources import fetch_checkpoint

CHECKPOINT_NAME = "resnet18.a1_in1k"


@pytest.fixture
def unpinned_checkpoint_path(tmp_path, monkeypatch):
    """Returns the only file in a temporary Hub cache: `CHECKPOINT_NAME` at a commit other than the pinned one."""
    commit = "a" * 40
    repository_directory = tmp_path / f"models--timm--{CHECKPOINT_NAME}"
    path = repository_directory / "snapshots" / commit / "model.safetensors"
    path.parent.mkdir(parents=True)
    path.touch()
    (repository_directory / "refs").mkdir()
    (repository_directory / "refs" / "main").write_text(commit)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return path


@pytest.mark.parametrize(
    "name",
    [
        "resnet18.tv_in1k",
        "resnet34.tv_in1k",
        "resnet34d.ra2_in1k",
        "densenet121.tv_in1k",
        "densenet201.tv_in1k",
    ],
)
def test_checkpoint_is_pinned_to_a_commit(name):
    assert re.fullmatch("[0-9a-f]{40}", CHECKPOINT_REVISIONS.get(name, "main"))


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKPOINT_REVISIONS)
def test_download_uses_the_pinned_commit(name):
    assert require_weights(name).parent.name == CHECKPOINT_REVISIONS[name]


@pytest.mark.usefixtures("unpinned_checkpoint_path")
def test_pinned_commit_is_downloaded_despite_another_cached_commit():
    with mock.patch("huggingface_hub.hf_hub_download", return_value="pinned") as download:
        assert fetch_checkpoint(CHECKPOINT_NAME).name == "pinned"
    assert download.call_args.kwargs["revision"] == CHECKPOINT_REVISIONS[CHECKPOINT_NAME]


def test_failed_download_falls_back_to_another_cached_commit(unpinned_checkpoint_path):
    with (
        mock.patch("huggingface_hub.hf_hub_download", side_effect=OSError),
        pytest.warns(UserWarning, match="Could not download"),
    ):
        assert fetch_checkpoint(CHECKPOINT_NAME) == unpinned_checkpoint_path


@pytest.mark.slow
def test_offline_error_explains_manual_download(tmp_path):
    environment = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "KERAS_HOME"), str(tmp_path))
    arguments = ["-m", "keras_resnet", "export", "resnet18", "--to", tmp_path / "export"]
    process = start_python(*arguments, HF_HUB_OFFLINE="1", **environment)
    _, stderr = wait_for_process(process, expected_status=1)
    commit = CHECKPOINT_REVISIONS[CHECKPOINT_NAME]
    assert f"https://huggingface.co/timm/{CHECKPOINT_NAME}/resolve/{commit}/model.safetensors" in stderr
    assert str(tmp_path / "models" / f"{CHECKPOINT_NAME}.safetensors") in stderr
    assert stderr.startswith("Error: ")
    assert stderr.count("\n") == 1


@pytest.mark.parametrize(
    "config_text",
    ["[" * 100_000, "[]", '{"pretrained_cfg": {"mean": 1}}'],
    ids=["deeply_nested", "not_an_object", "wrong_schema"],
)
def test_invalid_timm_config_is_rejected(config_text, tmp_path):
    (tmp_path / "config.json").write_text(config_text)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(keras_resnet.InputError, match=r"config\.json"):
        keras_resnet.ResNet20(weights=tmp_path / "model.safetensors", **SMALL_MODEL_OPTIONS)


def test_weights_load_from_a_run_directory(classifier_run):
    model = keras_resnet.ResNet8(weights=classifier_run, classes=3)
    assert_weights_copied(model, keras_resnet.load(classifier_run))


def test_unfinished_run_is_rejected(classifier_run, tmp_path):
    shutil.copy(classifier_run / "run.json", tmp_path)
    with pytest.raises(keras_resnet.InputError, match="not finished"):
        keras_resnet.ResNet8(weights=tmp_path, include_top=False)
