"""Exports, through the graph-mode session that TF Serving uses, beside other runtimes."""

import multiprocessing
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Case, Contender, repeat_call

PRECISIONS = ("int8", "bfloat16", "float32")


def _make_pixels(batch_size: int, dtype: Any, image_size: int = 224) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (batch_size, image_size, image_size, 3)).astype(dtype)


def export_model(name: str, output_path: Path, precision: str, data: Path) -> Path:
    command = [
        sys.executable,
        "-m",
        "keras_resnet",
        "export",
        name,
        f"--to={output_path}",
        f"--precision={precision}",
    ]
    calibration = [f"--data={data / 'imagenet-sample'}"] if precision == "int8" else []
    subprocess.run([*command, *calibration], check=True, capture_output=True)
    return output_path if output_path.suffix else output_path / "1"


def _prepare_peers(temp_directory: Path) -> None:
    import keras
    import timm
    import torch

    keras.applications.ResNet50(weights=None).export(temp_directory / "stock", verbose=False)
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    torch.onnx.export(
        model,
        torch.zeros(1, 3, 224, 224),
        temp_directory / "peer.onnx",
        input_names=["x"],
        dynamic_axes={"x": [0]},
        dynamo=False,
    )


def run_saved_model(
    path: Path, signature: str, batch_size: int, files: list[bytes] | None = None, rewrite: bool = False
) -> Iterator[int]:
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")
    config = tf.compat.v1.ConfigProto()
    # What the server's --mixed_precision=bfloat16 sets.
    config.graph_options.rewrite_options.auto_mixed_precision_onednn_bfloat16 = int(rewrite)
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        signature_def = tf.compat.v1.saved_model.load(session, ["serve"], str(path)).signature_def[signature]
        (feed,), fetches = (
            signature_def.inputs.values(),
            [output.name for output in signature_def.outputs.values()],
        )
        images = files or _make_pixels(batch_size, tf.as_dtype(feed.dtype).as_numpy_dtype)
        yield from repeat_call(partial(session.run, fetches, {feed.name: images}), batch_size)


def _make_nchw_pixels(batch_size: int) -> np.ndarray:
    return _make_pixels(batch_size, np.float32).transpose(0, 3, 1, 2).copy() / 128 - 1


def run_onnx_runtime(temp_directory: Path, batch_size: int) -> Iterator[int]:
    import onnxruntime

    session = onnxruntime.InferenceSession(temp_directory / "peer.onnx")
    yield from repeat_call(partial(session.run, None, {"x": _make_nchw_pixels(batch_size)}), batch_size)


def run_openvino(path: Path, batch_size: int, quantize: bool = False) -> Iterator[int]:
    """Runs a model in OpenVINO with a static batch size, which is its fastest configuration."""
    import openvino

    model = openvino.Core().read_model(path)
    images = _make_nchw_pixels(batch_size) if path.suffix == ".onnx" else _make_pixels(batch_size, np.uint8)
    model.reshape(list(images.shape))
    if quantize:
        import nncf

        model = nncf.quantize(model, nncf.Dataset([images]), subset_size=1, fast_bias_correction=True)
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "bf16"})
    yield from repeat_call(partial(compiled, images), batch_size)


def run_exported_file(runtime: str, path: Path, precision: str, batch_size: int) -> Iterator[int]:
    from keras_resnet.exporting.target import RUNTIMES

    yield from repeat_call(
        partial(RUNTIMES[runtime].load_model(path, precision), _make_pixels(batch_size, np.uint8)), batch_size
    )


def build_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    peer_export_process = multiprocessing.get_context("spawn").Process(
        target=_prepare_peers, args=(temp_directory,)
    )
    peer_export_process.start()
    versions = {
        precision: export_model("resnet50", temp_directory / precision, precision, data)
        for precision in PRECISIONS
    }
    files = {
        (suffix, precision): export_model(
            "resnet50", temp_directory / f"{precision}{suffix}", precision, data
        )
        for suffix in (".xml", ".onnx", ".tflite")
        for precision in ("int8", "float32")
    }
    peer_export_process.join()
    jpeg_files = [file.read_bytes() for file in sorted(data.glob("imagenet-sample/*/*"))[:16]]
    for batch_size in (16, 1):
        stock = partial(run_saved_model, temp_directory / "stock", "serving_default", batch_size)
        contenders: dict[str, Contender] = {
            **{
                f"Our SavedModel, {name}": partial(run_saved_model, path, "pixels", batch_size)
                for name, path in versions.items()
            },
            "Our OpenVINO file, int8": partial(run_openvino, files[".xml", "int8"], batch_size),
            "Our OpenVINO file, bfloat16": partial(run_openvino, files[".xml", "float32"], batch_size),
            **{
                f"Our {runtime} file, {precision}": partial(
                    run_exported_file, runtime, files[suffix, precision], precision, batch_size
                )
                for runtime, suffix in (("onnx", ".onnx"), ("litert", ".tflite"))
                for precision in ("int8", "float32")
            },
            "Stock Keras export, float32": stock,
            "Stock Keras export, bfloat16 flag": partial(stock, rewrite=True),
            "timm in ONNX Runtime, float32": partial(run_onnx_runtime, temp_directory, batch_size),
            "timm in OpenVINO, bfloat16": partial(run_openvino, temp_directory / "peer.onnx", batch_size),
            "timm in OpenVINO, int8": partial(
                run_openvino, temp_directory / "peer.onnx", batch_size, quantize=True
            ),
        }
        for name, path in versions.items() if batch_size > 1 else ():
            contenders[f"Our SavedModel, {name}, from JPEG"] = partial(
                run_saved_model, path, "serving_default", batch_size, jpeg_files
            )
        yield Case(f"Serving resnet50, batch {batch_size}", contenders)


def run_export_executor(name: str, precision: str) -> Iterator[int]:
    """Runs an export's graph without writing a SavedModel. Random weights do not affect its speed."""
    import tensorflow as tf

    import keras_resnet
    from keras_resnet.exporting.saved_model import build_export_executor
    from keras_resnet.exporting.target import ExportTarget
    from keras_resnet.graph.steps import build_graph

    segmenter, _, backbone = name.rpartition(" on ")
    model = keras_resnet.build(backbone, weights=None)
    model = getattr(keras_resnet, segmenter)(model, 11) if segmenter else model
    images = _make_pixels(1, np.uint8, 512) if segmenter else _make_pixels(16, np.uint8)
    run = build_export_executor(build_graph(model), ExportTarget(Path(), precision), [images[:1]])
    yield from repeat_call(partial(run, tf.constant(images)), len(images))


def build_precision_cases(data: Path, temp_directory: Path) -> Iterator[Case]:
    classifiers = ("resnet18", "resnext50", "preactresnet50", "iresnet50", "densenet121", "res2net50")
    for name in (*classifiers, "UNet on resnet18"):
        yield Case(
            f"Precisions, {name}",
            {precision: partial(run_export_executor, name, precision) for precision in PRECISIONS},
        )
