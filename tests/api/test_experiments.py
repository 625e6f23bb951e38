"""The ablation studies of the experiment command."""

import pytest
from html_page import HtmlPage
from prediction_helpers import run_command

from keras_resnet import InputError
from keras_resnet.api.experiments import run_experiment


@pytest.mark.slow
def test_second_experiment_reuses_finished_runs(image_directory, tmp_path, capsys):
    flags = ["--data", image_directory, "--run_dir", tmp_path]
    flags += ["--epochs", 1, "--image_size", 16, "--depths", 20]
    assert run_command("experiment", "shortcuts", *flags) == 0
    assert run_command("experiment", "responses", *flags) == 0
    stdout, stderr = capsys.readouterr()
    assert stderr.count("already finished") == 2
    assert "mean_response" in stdout
    assert "resnet20-highway" in HtmlPage(tmp_path / "shortcuts.html").texts
    assert "layer, sorted" in HtmlPage(tmp_path / "responses.html").texts


def test_user_file_at_the_report_path_is_rejected_before_training(tmp_path):
    (tmp_path / "shortcuts.html").write_text("user content")
    with pytest.raises(InputError, match=r"shortcuts\.html exists"):
        run_experiment("shortcuts", tmp_path / "missing_data", tmp_path)
