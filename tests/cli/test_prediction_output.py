"""Terminal and CSV formatting of predictions."""

import csv
import io

import pytest
from helpers import make_image
from PIL import Image
from prediction_helpers import build_classifier, run_command

import keras_resnet
from keras_resnet.cli.prediction_output import format_prediction_text


def predict_csv_records(capsys, *arguments):
    assert run_command("predict", *arguments, "--csv") == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_text_escapes_control_characters():
    name, escaped_name = "é\x1b[2J\nb\x9b", r"é\x1b[2J\nb\x9b"
    text = format_prediction_text({"file": name, "classes": [name], "scores": [1]})
    assert text == f"{escaped_name}: {escaped_name} 1.000"


@pytest.mark.slow
def test_csv_escapes_spreadsheet_formulas(tmp_path, monkeypatch, capsys):
    class_names = ["=1+1", " @SUM(A1)", "a;+2", "-7", 'line\nbreak, "quoted"']
    escaped_names = ["'=1+1", "' @SUM(A1)", "a;'+2", "-7", 'line\\nbreak, "quoted"']
    monkeypatch.chdir(tmp_path)
    build_classifier(classes=5, class_names=class_names).save("model.keras")
    make_image((90, 70)).save("=cmd.png")
    (record,) = predict_csv_records(capsys, "model.keras", "=cmd.png")
    (row,) = keras_resnet.predict("model.keras", "=cmd.png")
    assert list(record)[:5] == ["file", "class", "score", "class_2", "score_2"]
    assert record["file"] == "'=cmd.png"
    assert list(record.values())[1::2] == [escaped_names[index] for index in row["indices"]]
    assert float(record["score"]) == pytest.approx(row["scores"][0])


@pytest.mark.slow
def test_detection_csv_has_a_record_per_box_or_empty_image(
    detector_run, detection_directory, tmp_path, capsys
):
    image_path, empty_path = detection_directory / "JPEGImages" / "0.jpg", tmp_path / "empty.png"
    Image.new("RGB", (96, 64), "gray").save(empty_path)
    records = predict_csv_records(capsys, detector_run, image_path, empty_path, "--min_score=0.5")
    *box_records, empty_record = records
    assert sorted(record["class"] for record in box_records) == ["blue", "red"]
    assert float(box_records[0]["x1"]) > 20
    assert empty_record == dict.fromkeys(box_records[0], "") | {"file": str(empty_path)}


@pytest.mark.slow
def test_segmentation_csv_has_class_fractions_per_image(segmenter_run, segmentation_directory, capsys):
    records = predict_csv_records(capsys, segmenter_run, segmentation_directory / "val" / "images")
    assert len(records) == 4
    fractions = [float(records[0][name]) for name in ("field", "<b>pond", "road")]
    assert sum(fractions) == pytest.approx(1)
