"""`serve`: runs an HTTP server with the REST API of TensorFlow Serving until the process is stopped."""

import contextlib
import functools
import importlib.util
import logging
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable

import numpy as np
from tqdm import tqdm

from keras_resnet.api.export import export
from keras_resnet.api.model_loading import find_export_version, infer_model_name
from keras_resnet.config.preprocessing import get_band_count, is_per_band
from keras_resnet.exporting import loading
from keras_resnet.exporting.signatures import make_image_request
from keras_resnet.graph.introspection import get_display_names
from keras_resnet.utils import console
from keras_resnet.utils.errors import InputError


def _create_server_socket(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        message = f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        raise InputError(message) from None


def serve_model(
    model: str, host: str, port: int, max_body_bytes: int, on_ready: Callable[[str, str], None]
) -> None:
    """Serves `model`, which is first exported to a temporary directory unless it is a SavedModel.

    Args:
        model: A model name, a run directory, a model file or a SavedModel.
        host: The address to listen on.
        port: The port to listen on, or 0 for any free port.
        max_body_bytes: The maximum size of a request body.
        on_ready: Called with the server's URL and the model's name once the server accepts requests.
    """
    if not importlib.util.find_spec("aiohttp"):
        raise InputError('serve needs its extra. In the clone, run: pip install ".[serve]"')
    from aiohttp import web

    from keras_resnet.server import app, batching

    # The default lock holds a named semaphore, which the `os._exit` below would leak with a warning.
    tqdm.set_lock(threading.RLock())
    # Fail early on a bad address, but refuse connections until the model is loaded.
    _create_server_socket(host, port).close()
    with contextlib.ExitStack() as stack:
        if not (version := find_export_version(model)):
            console.log_info(f"Exporting {model} to a temporary directory. Serving an export starts faster.")
            version = export(model, stack.enter_context(tempfile.TemporaryDirectory()))
        metadata = loading.read_validated_metadata(version)
        open_session = functools.partial(loading.open_serving_session, version, use_gpus=True)
        with loading.translate_load_errors(version):
            session = stack.enter_context(open_session())
        signatures = {name: spec for name, spec in sorted(session.signatures.items()) if spec.inputs}
        band_ranges = None
        if "serving_default" in signatures:
            value_range = loading.parse_export_value_range(version, metadata)
            band_ranges = value_range if is_per_band(value_range) else None
            blank_image = np.zeros((32, 32, get_band_count(value_range)), np.uint8)
            session(make_image_request("serving_default", blank_image, value_range))
        version_number = int(version.name) if version.name.isascii() and version.name.isdigit() else 1
        class_names = get_display_names(metadata.get("classes", []))
        servable = app.ServableInfo(
            infer_model_name(model), str(version_number), signatures, class_names, band_ranges
        )

        batcher = batching.DynamicBatcher(session, functools.partial(open_session, use_private_threads=True))
        listener = stack.enter_context(_create_server_socket(host, port))
        stack.enter_context(batcher.run_workers())
        url_host = f"[{host}]" if ":" in host else host
        url = f"http://{url_host}:{listener.getsockname()[1]}"
        logging.getLogger("aiohttp.server").addFilter(app.is_server_log_record)
        web.run_app(
            app.RestApi(servable, batcher, max_body_bytes, app.is_loopback(host)).build_application(),
            sock=listener,
            print=lambda _: on_ready(url, servable.name),
            access_log=None,
            handler_cancellation=True,
            keepalive_timeout=app.UPLOAD_TIMEOUT_SECONDS,
            shutdown_timeout=1,  # aiohttp waits this long twice before it cancels a handler
        )
    if batcher.has_live_workers():
        # A TensorFlow op cannot be interrupted, and a normal exit would wait for its thread.
        sys.stdout.flush()
        os._exit(0)
