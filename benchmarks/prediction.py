"""Prediction benchmarks: `Predictor` in a loop, the HTTP server, and export time."""

import asyncio
import base64
import io
import json
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import serving
from benchmarks.harness import Case, repeat_call

SIZES = {"500x375": (500, 375), "12 megapixels": (4000, 3000)}
CLIENT_COUNT = 16


def _load_image(data: Path, size: tuple[int, int]) -> Image.Image:
    return Image.open(min(data.glob("imagenet-sample/*/*"))).convert("RGB").resize(size)


def _encode_jpeg(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    return file.getvalue()


def run_predictor(name: str, data: Path, size: tuple[int, int], input_type: str) -> Iterator[int]:
    import keras_resnet

    image = _load_image(data, size)
    inputs = {"array": np.asarray(image), "PIL image": image, "JPEG bytes": _encode_jpeg(image)}[input_type]
    yield from repeat_call(partial(keras_resnet.Predictor(keras_resnet.build(name)), inputs))


def run_predict_on_batch(name: str) -> Iterator[int]:
    import keras_resnet

    model = keras_resnet.build(name)
    image_size = keras_resnet.preprocessing_of(model).crop
    yield from repeat_call(
        partial(model.predict_on_batch, np.zeros((1, image_size, image_size, 3), np.float32))
    )


def measure_memory_growth() -> Iterator[dict[str, float]]:
    """Yields the peak memory gained over 10,000 predictions on images of varying size."""
    import keras_resnet

    predict, rng = keras_resnet.Predictor(keras_resnet.ResNet20()), np.random.default_rng(0)
    pixels = rng.integers(0, 256, (400, 400, 3), np.uint8)

    def measure_peak_memory(call_count: int) -> float:
        for height, width in rng.integers(100, 400, (call_count, 2)):
            predict(pixels[:height, :width])
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    while True:
        initial_peak, start = measure_peak_memory(500), time.perf_counter()
        yield {
            "MB gained": measure_peak_memory(10_000) - initial_peak,
            "seconds": time.perf_counter() - start,
        }


async def _send_requests(url: str, body: bytes, seconds: float) -> int:
    import aiohttp

    deadline, prediction_count = time.perf_counter() + seconds, 0

    async def run_client(session: Any) -> None:
        nonlocal prediction_count
        while time.perf_counter() < deadline:
            async with session.post(url, data=io.BytesIO(body), raise_for_status=True) as response:
                prediction_count += len((await response.json())["predictions"])

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(run_client(session) for _ in range(CLIENT_COUNT)))
    return prediction_count


def run_server(export: Path, jpeg: bytes) -> Iterator[dict[str, float]]:
    """Yields the server's throughput under concurrent clients, which share its CPU cores."""
    body = json.dumps({"instances": [{"b64": base64.b64encode(jpeg).decode()}]}).encode()
    command = [sys.executable, "-m", "keras_resnet", "serve", str(export), "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            assert server.stdout
            server.stdout.readline()
            url = f"{server.stdout.readline().split()[-1]}:predict"
            while True:
                start = time.perf_counter()
                rate = asyncio.run(_send_requests(url, body, 3)) / (time.perf_counter() - start)
                status = Path(f"/proc/{server.pid}/status").read_text()
                yield {"rate": rate, "server's peak MB": int(status.split("VmHWM:")[1].split()[0]) / 1024}
        finally:
            server.terminate()


def time_export(name: str, temp_directory: Path) -> Iterator[dict[str, float]]:
    while True:
        start = time.perf_counter()
        command = [sys.executable, "-m", "keras_resnet", "export", name, f"--to={temp_directory / name}"]
        subprocess.run(command, check=True, capture_output=True)
        yield {"seconds": time.perf_counter() - start}


def build_predictor_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    for name in ("resnet50", "resnet18", "resnet20"):
        contenders = {
            f"Predictor, {label}, {input_type}": partial(run_predictor, name, data, size, input_type)
            for label, size in SIZES.items()
            for input_type in ("array", "PIL image", "JPEG bytes")
        }
        peer = {"predict_on_batch, one ready image": partial(run_predict_on_batch, name)}
        yield Case(f"One image a call, {name}", contenders | peer)
    yield Case(
        "A loop of 10,000",
        {"Predictor, resnet20": measure_memory_growth},
        is_end_to_end=True,
        max_rounds={"Predictor, resnet20": 1},
    )


def build_http_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    exports = {name: partial(time_export, name, temp_directory) for name in ("resnet50", "resnet18")}
    yield Case("Exporting in float32", exports, is_end_to_end=True, max_rounds=dict.fromkeys(exports, 1))
    for precision in ("float32", "int8"):
        export = serving.export_model("resnet50", temp_directory / precision, precision, data)
        for label, size in SIZES.items():
            jpeg = _encode_jpeg(_load_image(data, size))
            contenders = {
                f"serve, {CLIENT_COUNT} clients": partial(run_server, export, jpeg),
                "The export, in batches of 16": partial(
                    serving.run_saved_model, export, "serving_default", 16, [jpeg] * 16
                ),
            }
            yield Case(f"HTTP, resnet50 in {precision}, {label}", contenders)
