"""An in-process `keras-resnet serve` on 127.0.0.1, and a client for it. Importing this skips without aiohttp."""

import asyncio
import base64
import contextlib
import functools
import http.client
import json
import socket
import threading

import pytest
from helpers import encode_image, make_image

from keras_resnet.exporting.loading import open_serving_session
from keras_resnet.storage.export_directory import read_export_metadata

web = pytest.importorskip("aiohttp.web")

from keras_resnet.server import app, batching

PREDICT_PATH = "/v1/models/net:predict"
MAX_BODY_BYTES = 2**21
# The even indices are PNGs, and the odd ones are JPEGs.
IMAGES = [
    encode_image(make_image((40 + seed, 30), seed), "JPEG" if seed % 2 else "PNG") for seed in range(16)
]


@contextlib.contextmanager
def run_server(
    version_directory, wrap_runner=lambda run_signature: run_signature, open_session=None, band_ranges=None
):
    """Serves an export as "net" in a thread, and yields the port.

    Args:
        version_directory: The SavedModel.
        wrap_runner: Decorates the function that runs a batch of small images.
        open_session: Opens the session for large images. By default it loads the SavedModel again.
        band_ranges: Those of a multi-band model.
    """
    loop = asyncio.new_event_loop()
    class_names = read_export_metadata(version_directory)["classes"]
    open_session = open_session or functools.partial(open_serving_session, version_directory)
    with (
        open_serving_session(version_directory) as session,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        servable = app.ServableInfo("net", "1", session.signatures, class_names, band_ranges)
        batcher = batching.DynamicBatcher(wrap_runner(session), open_session)
        api = app.RestApi(servable, batcher, MAX_BODY_BYTES, loopback_only=True)
        runner = web.AppRunner(api.build_application(), handler_cancellation=True)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.SockSite(runner, listener).start())
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            with batcher.run_workers():
                yield listener.getsockname()[1]
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


def send_request(port, path=PREDICT_PATH, body=None, method=None, headers=None):
    """Returns the response's status and JSON. A `body` that is a dictionary is sent as JSON."""
    content = json.dumps(body) if isinstance(body, dict) else body
    method = method or ("GET" if body is None else "POST")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, content, headers or {})
        response = connection.getresponse()
        return response.status, json.load(response)


def get_status(*arguments, **options):
    """Returns the status of `send_request`."""
    status, _ = send_request(*arguments, **options)
    return status


def encode_instances(*images):
    """Returns the encoded `images` as the base64 objects of TF Serving's REST API."""
    return [{"b64": base64.b64encode(image).decode()} for image in images]
