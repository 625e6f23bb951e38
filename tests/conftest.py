"""Environment settings, and the data sets, runs and exports that tests share."""

import ctypes
import functools
import gc
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ |= {"NO_GCE_CHECK": "true", "TF_CPP_MIN_LOG_LEVEL": "3", "KERAS_BACKEND": "tensorflow"}
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF then use their stubs
WORKER_COUNT = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))
if WORKER_COUNT:  # avoids oversubscribing the cores
    for name in ("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(name, str(max(1, os.cpu_count() // WORKER_COUNT)))
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:  # httpcore2 2.19 overflows on one of over 24 days
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
_TEMP_DIRECTORY = tempfile.TemporaryDirectory(prefix="keras-resnet-tests-")
os.environ |= {
    "KERAS_RESNET_CACHE": f"{_TEMP_DIRECTORY.name}/cache",
    "TFDS_DATA_DIR": f"{_TEMP_DIRECTORY.name}/tfds",
}

import filelock
import keras
import pytest
import tensorflow as tf
from helpers import (
    REPOSITORY_ROOT,
    SMALL_DETECTOR_OVERRIDES,
    SMALL_SEGMENTER_RECIPE,
    TINY_RECIPE,
    write_classification_dataset,
    write_detection_dataset,
    write_segmentation_dataset,
)
from tensorflow.python.util import tf_stack

import keras_resnet
from keras_resnet.image import decode

GPU_MEMORY_LIMIT_MB = 1536
# Tracing allocates many objects, and garbage collection at the default threshold takes 5% of the tests' time.
gc.freeze()
gc.set_threshold(100_000)
# So does recording the call stack of each op, which only error messages use.
tf_stack.extract_stack = functools.cache(tf_stack.extract_stack)


def pytest_configure(config):
    """Creates two logical CPUs. With `-m gpu`, also creates at least two logical GPUs with a memory limit."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # the tests' many processes would compete for a GPU
    [cpu], gpus = tf.config.list_physical_devices("CPU"), tf.config.list_physical_devices("GPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    logical_gpus = [tf.config.LogicalDeviceConfiguration(GPU_MEMORY_LIMIT_MB)] * (2 if len(gpus) == 1 else 1)
    for gpu in gpus:
        tf.config.set_logical_device_configuration(gpu, logical_gpus)


@pytest.fixture(scope="module", autouse=True)
def _memory_cleanup():
    """Returns freed memory to the system, since TensorFlow's threads leave gigabytes in glibc's arenas."""
    yield
    gc.collect()
    gc.freeze()  # what is left is mostly imported modules, which need not be searched again
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(autouse=True)
def _fixed_random_seed():
    """Makes a test's random numbers independent of the tests that its worker ran before."""
    keras.utils.set_random_seed(0)


@pytest.fixture
def empty_trace_cache():
    """Clears the traced decoding graphs, for a test that patches a limit which they hold as a constant."""
    decode._get_traced_function.cache_clear()
    yield
    decode._get_traced_function.cache_clear()


@pytest.fixture(scope="session")
def shared_directory():
    """Returns the directory of real data and published figures, which are not part of the repository."""
    directory = Path(os.environ.get("KERAS_RESNET_TEST_DATA", REPOSITORY_ROOT.parent / "shared"))
    if not (directory / "data").is_dir():
        pytest.skip("needs the test data; see docs/architecture.md")
    return directory


@pytest.fixture(scope="session")
def archive_extractor(shared_directory, cached_directory_factory):
    """Returns a function that extracts a real data set by name, and returns its directory."""

    def extract_archive(name):
        command = ["tar", "-xzf", shared_directory / "data" / f"{name}.tar.gz", "-C"]
        return (
            cached_directory_factory(name, lambda path: subprocess.run([*command, path], check=True)) / name
        )

    return extract_archive


@pytest.fixture(scope="session")
def cached_directory_factory(tmp_path_factory):
    """Returns `get_directory(name, populate)`, which populates a directory once for all xdist workers."""
    root = tmp_path_factory.getbasetemp().parent if WORKER_COUNT else tmp_path_factory.getbasetemp()

    def get_directory(name, populate):
        directory, done_marker = root / name, root / f"{name}.done"
        with filelock.FileLock(root / f"{name}.lock"):
            if not done_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)  # left by a failed `populate`
                directory.mkdir()
                populate(directory)
                done_marker.touch()
        return directory

    return get_directory


@pytest.fixture(scope="session")
def directory_copy_factory(cached_directory_factory, tmp_path_factory):
    """Like `cached_directory_factory`, but gives each worker a copy, for directories that commands lock or modify."""

    def copy_directory(name, populate):
        return shutil.copytree(cached_directory_factory(name, populate), tmp_path_factory.mktemp(name) / name)

    return copy_directory


@pytest.fixture(scope="session")
def image_directory(cached_directory_factory):
    return cached_directory_factory("photos", write_classification_dataset)


@pytest.fixture(scope="session")
def detection_directory(cached_directory_factory):
    return cached_directory_factory("boxes", write_detection_dataset)


@pytest.fixture(scope="session")
def segmentation_directory(cached_directory_factory):
    return cached_directory_factory("roads", write_segmentation_dataset)


@pytest.fixture(scope="session")
def classifier_run(image_directory, directory_copy_factory):
    def train(run_directory):
        keras_resnet.train(image_directory, run_directory, TINY_RECIPE, epochs=8, precision="float32")

    return directory_copy_factory("run", train)


@pytest.fixture(scope="session")
def detector_run(detection_directory, directory_copy_factory):
    def train(run_directory):
        metrics = keras_resnet.train(
            detection_directory, run_directory, epochs=20, **SMALL_DETECTOR_OVERRIDES
        )
        assert metrics["ap50"] > 0.9

    return directory_copy_factory("detector", train)


@pytest.fixture(scope="session")
def segmenter_run(segmentation_directory, directory_copy_factory):
    def train(run_directory):
        keras_resnet.train(segmentation_directory, run_directory, SMALL_SEGMENTER_RECIPE, precision="float32")

    return directory_copy_factory("segmenter", train)


@pytest.fixture(scope="session")
def classifier_saved_model(classifier_run, image_directory, directory_copy_factory):
    export = functools.partial(keras_resnet.export, classifier_run, data=image_directory)
    return directory_copy_factory("exported", export) / "1"


@pytest.fixture(scope="session")
def detector_saved_model(detector_run, detection_directory, directory_copy_factory):
    export = functools.partial(keras_resnet.export, detector_run, data=detection_directory)
    return directory_copy_factory("exported_detector", export) / "1"


@pytest.fixture(scope="session")
def segmenter_saved_model(segmenter_run, segmentation_directory, directory_copy_factory):
    export = functools.partial(keras_resnet.export, segmenter_run, data=segmentation_directory)
    return directory_copy_factory("exported_segmenter", export) / "1"
