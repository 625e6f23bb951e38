"""The server's queue limits, its separate worker for large images, and cancellation."""

import contextlib
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from helpers import make_png_with_declared_size
from server_helpers import IMAGES, PREDICT_PATH, encode_instances, get_status, run_server

from keras_resnet.exporting.loading import ServingSession
from keras_resnet.server import batching

LARGE_PNG = make_png_with_declared_size(12_000, 12_000)


class InfiniteLoopSessionFactory:
    """Opens TensorFlow sessions whose only signature loops until the session is closed.

    The semaphores `started` and `stopped` are released when a run starts and stops.
    """

    def __init__(self):
        self.started = threading.Semaphore(0)
        self.stopped = threading.Semaphore(0)

    @contextlib.contextmanager
    def open_session(self):
        with tf.Graph().as_default() as graph:
            images = tf.compat.v1.placeholder(tf.string, [None])
            output = tf.while_loop(lambda value: value > 0, lambda value: [abs(value)], [tf.size(images)])[0]
            signature = tf.compat.v1.saved_model.predict_signature_def({"image_bytes": images}, {"y": output})
        with contextlib.closing(tf.compat.v1.Session(graph=graph)) as session:

            def run_signature(request):
                self.started.release()
                try:
                    return ServingSession(session, {"serving_default": signature})(request)
                finally:
                    self.stopped.release()

            yield run_signature


@contextlib.contextmanager
def post_large_image(port):
    """Sends a request without reading the response, and disconnects on exit."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", PREDICT_PATH, json.dumps({"instances": encode_instances(LARGE_PNG)}))
        yield


@pytest.mark.slow
def test_server_returns_503_only_while_the_queue_is_full(classifier_saved_model, monkeypatch):
    monkeypatch.setattr(batching, "MAX_QUEUED_JOBS", 4)
    unblocked = threading.Event()

    def block_runner(run_signature):
        return lambda request: unblocked.wait(60) and run_signature(request)

    def post_three_images(port):
        status = get_status(port, body={"instances": encode_instances(*IMAGES[:3])})
        unblocked.set()  # the first response can only be a 503
        return status

    with run_server(classifier_saved_model, block_runner) as port, ThreadPoolExecutor(6) as executor:
        assert set(executor.map(post_three_images, [port] * 6)) == {200, 503}
        assert post_three_images(port) == 200


@pytest.mark.slow
def test_large_images_occupy_only_their_own_worker(classifier_saved_model):
    sessions = InfiniteLoopSessionFactory()
    with (
        run_server(classifier_saved_model, open_session=sessions.open_session) as port,
        post_large_image(port),
        post_large_image(port),
    ):
        assert sessions.started.acquire(timeout=60)
        assert get_status(port, body={"instances": encode_instances(IMAGES[0])}) == 200
        assert not sessions.started.acquire(blocking=False)  # the second large image is still queued


def test_running_large_image_is_cancelled_when_its_client_disconnects(classifier_saved_model):
    sessions = InfiniteLoopSessionFactory()
    with run_server(classifier_saved_model, open_session=sessions.open_session) as port:
        for _ in range(2):
            with post_large_image(port):
                assert sessions.started.acquire(timeout=60)
            assert sessions.stopped.acquire(timeout=60)


def test_pixels_are_counted_in_a_header_that_pillow_rejects():
    chunk_with_invalid_checksum = b"\0\0\0\1tEXtx\0\0\0\0"
    data = LARGE_PNG[:33] + chunk_with_invalid_checksum + LARGE_PNG[33:]
    assert batching.InferenceJob("serving_default", "image_bytes", data).pixel_count == 12_000**2


def test_shutdown_does_not_wait_for_a_running_batch():
    started, unblocked = threading.Event(), threading.Event()

    def run_signature(request):
        started.set()
        unblocked.wait(20)
        return {"values": np.zeros(1)}

    batcher = batching.DynamicBatcher(run_signature, None)
    job = batching.InferenceJob("serving_default", "image_bytes", IMAGES[0])
    with batcher.run_workers():
        batcher.submit_jobs([job])
        assert started.wait(60)
    is_done_at_shutdown = job.result.done()
    unblocked.set()
    assert not is_done_at_shutdown
