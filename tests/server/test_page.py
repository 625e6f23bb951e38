"""The server's demo page, in Chromium."""

import contextlib
import io
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest
from multi_band_models import BAND_RANGES, export_band_model, make_band_image, write_band_tiff
from PIL import Image
from server_helpers import run_server

import keras_resnet as kr

pytestmark = pytest.mark.slow

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
DROP_FILE_SCRIPT = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
# The export fixture, the data set fixture, and an image in that data set.
MODEL_CASES = {
    "classifier": ("classifier_saved_model", "image_directory", "val/red/000.jpg"),
    "detector": ("detector_saved_model", "detection_directory", "JPEGImages/0.jpg"),
    "segmenter": ("segmenter_saved_model", "segmentation_directory", "val/images/12.png"),
}
SCORE_KEYS = {"classifier": "scores", "detector": "scores", "segmenter": "shares"}
HAS_OVERLAY = {"classifier": False, "detector": True, "segmenter": True}


class ServedModel(NamedTuple):
    kind: str
    version_directory: Path
    image_path: Path
    url: str


class DemoPage(NamedTuple):
    page: Any
    requested_urls: list[str]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module", params=MODEL_CASES)
def served_model(request, browser):
    export_fixture, dataset_fixture, relative_path = MODEL_CASES[request.param]
    version_directory = request.getfixturevalue(export_fixture)
    image_path = request.getfixturevalue(dataset_fixture) / relative_path
    # Playwright has an event loop in this thread, so the server starts in another.
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as executor:
        port = executor.submit(stack.enter_context, run_server(version_directory)).result()
        yield ServedModel(request.param, version_directory, image_path, f"http://127.0.0.1:{port}/")


@pytest.fixture
def demo(browser, served_model):
    """Returns a page that shows the prediction for a dropped image, whose file name needs HTML escaping."""
    requested_urls = []
    with contextlib.closing(browser.new_page()) as page:
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(served_model.url)
        page.evaluate(DROP_FILE_SCRIPT, ["<i>image", list(served_model.image_path.read_bytes())])
        page.get_by_text("<i>image").wait_for()
        yield DemoPage(page, requested_urls)


def upload_invalid_file(page):
    page.set_input_files("input", {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": b"text"})


def test_table_shows_the_result_of_predict(demo, served_model):
    (expected,) = kr.predict(served_model.version_directory, np.array(Image.open(served_model.image_path)))
    assert demo.page.locator("td:nth-child(2)").all_text_contents() == expected["classes"]
    percentages = demo.page.locator("td:last-child").all_text_contents()
    scores = [float(text.removesuffix("%")) / 100 for text in percentages]
    np.testing.assert_allclose(scores, expected[SCORE_KEYS[served_model.kind]], atol=0.01)


def test_canvas_has_an_overlay_only_for_boxes_or_masks(demo, served_model):
    image = Image.open(served_model.image_path)
    screenshot = Image.open(io.BytesIO(demo.page.locator("canvas").screenshot())).convert("RGB")
    differences = np.abs(np.int16(screenshot.resize(image.size)) - image).max(2)
    has_overlay = np.mean(differences > 40) > 0.003
    assert has_overlay == HAS_OVERLAY[served_model.kind]


def test_invalid_file_shows_the_error(demo):
    upload_invalid_file(demo.page)
    demo.page.get_by_text("a.jpg: refused").wait_for()


def test_page_requests_only_its_own_origin(demo, served_model):
    upload_invalid_file(demo.page)
    demo.page.get_by_text("a.jpg: ").wait_for()
    assert demo.requested_urls
    assert all(url.startswith(served_model.url) for url in demo.requested_urls)


def test_multi_band_page_takes_a_tiff(browser, cached_directory_factory, tmp_path):
    version_directory = export_band_model("segmentation", cached_directory_factory)
    path = write_band_tiff(tmp_path / "scene.tif", make_band_image())
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as executor:
        port = executor.submit(
            stack.enter_context, run_server(version_directory, band_ranges=BAND_RANGES)
        ).result()
        page = stack.enter_context(contextlib.closing(browser.new_page()))
        page.goto(f"http://127.0.0.1:{port}/")
        assert "a TIFF of 13 bands" in page.locator("label").text_content()
        page.set_input_files("input", path)
        page.get_by_text("scene.tif").wait_for()
        assert page.locator("canvas").is_visible()
        assert sorted(page.locator("td:nth-child(2)").all_text_contents()) == sorted(
            kr.predict(version_directory, path)[0]["classes"]
        )
