"""The path, format and precision of an export."""

from dataclasses import dataclass
from pathlib import Path

from keras_resnet.exporting import requirements
from keras_resnet.exporting.runtimes.base import Runtime
from keras_resnet.exporting.runtimes.litert import LiteRtRuntime
from keras_resnet.exporting.runtimes.onnx import OnnxRuntime
from keras_resnet.exporting.runtimes.openvino import OpenVinoRuntime
from keras_resnet.utils import overwrite_guard
from keras_resnet.utils.errors import InputError, check_choice

SAVED_MODEL_FORMAT = "savedmodel"
RUNTIMES = {runtime.name: runtime for runtime in (OnnxRuntime(), LiteRtRuntime(), OpenVinoRuntime())}
_FORMATS_BY_SUFFIX = {runtime.suffix: name for name, runtime in RUNTIMES.items()}
_UNSUPPORTED_SUFFIX_HINTS = {
    ".litert .lite": "For LiteRT, end the name in .tflite.",
    ".bin": "For OpenVINO, end the name in .xml; the .bin file is written beside it.",
    ".keras .h5 .hdf5": (
        'For a Keras file, call keras_resnet.load(MODEL).save("net.keras"); a run has one, model.keras.'
    ),
    ".pb .pbtxt": "Pass a directory: the graph is written to its VERSION/saved_model.pb.",
    ".zip .tar .gz .tgz": "Pass a directory, and archive it afterwards.",
    ".pt .pth .safetensors .engine .plan .trt .mlmodel .mlpackage": (
        "Export with --format onnx, and use a converter from ONNX."
    ),
}


@dataclass(frozen=True)
class ExportTarget:
    """An export's destination: a file for `runtime` or, if that is None, a directory of SavedModel versions."""

    path: Path
    precision: str = "float32"
    runtime: Runtime | None = None

    @property
    def is_int8(self) -> bool:
        return self.precision == "int8"

    def check_overwrite(self) -> None:
        """Raises an InputError if the export would overwrite a file that this package did not write."""
        if self.runtime:
            overwrite_guard.check_model_overwrite(self.runtime.list_model_files(self.path))


def resolve_export_target(path: Path, format: str | None, precision: str) -> ExportTarget:
    """Returns a target that this machine can write and verify. `format` defaults to that of `path`'s suffix."""
    check_choice("precision", precision, requirements.SERVER_REQUIREMENTS)
    check_choice("format", format, (SAVED_MODEL_FORMAT, *RUNTIMES, None))
    for suffixes, hint in _UNSUPPORTED_SUFFIX_HINTS.items():
        if path.suffix.lower() in suffixes.split():
            raise InputError(f"export does not write a file such as {path.name}. {hint}")
    suffix_format = _FORMATS_BY_SUFFIX.get(path.suffix.lower(), SAVED_MODEL_FORMAT)
    format = format or suffix_format
    runtime = RUNTIMES.get(format)
    if format != suffix_format or (runtime and path.suffix != runtime.suffix):
        expected = f"a file that ends in {runtime.suffix}" if runtime else "a directory"
        raise InputError(f"For --format {format}, --to must name {expected}, not {path.name}.")
    if runtime is None:
        requirements.check_precision_support(precision)
    else:
        runtime.check_precision(precision)
        runtime.check_installed()
    target = ExportTarget(path, precision, runtime)
    target.check_overwrite()
    return target
