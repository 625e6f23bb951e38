"""Dynamic batching of images across requests, in which one image's failure does not affect the others."""

import collections
import contextlib
import io
import math
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from keras_resnet.config.preprocessing import BandRanges
from keras_resnet.exporting.publishing import SignatureRunner
from keras_resnet.exporting.warmup import SignatureRequest
from keras_resnet.image import header, pillow_io
from keras_resnet.image.decode import trace_once
from keras_resnet.server.protocol import ImageOutputs, PredictRequest, RequestError
from keras_resnet.server.tiff_input import TiffInput
from keras_resnet.utils.types import Tensor

MAX_QUEUED_JOBS = 512
MAX_QUEUED_BYTES = 2**29
# Pixels are limited too, since a small file can hold a huge image, and latency depends on the pixel count.
_MAX_REQUEST_PIXELS = 500_000_000
_MAX_QUEUED_PIXELS = 2_000_000_000
_MAX_BATCH_PIXELS = 32_000_000
_MAX_BATCH_JOBS = 8
# A larger image can take gigabytes and many seconds, so it runs alone, in a session that can be cancelled.
LARGE_IMAGE_PIXELS = 16_000_000
# While one batch is idle between two ops, the other uses the cores.
_BATCH_WORKER_COUNT = 2
_JOIN_TIMEOUT_SECONDS = 0.2

SessionFactory = Callable[[], contextlib.AbstractContextManager[SignatureRunner]]


class CancellableSession:
    """A TensorFlow session whose running request can be cancelled. Not thread-safe.

    TensorFlow cancels a run only when its session is closed, so the session is opened on first use and
    again after each cancellation. A run stops at the next loop iteration, such as a segmenter's next tile.
    """

    def __init__(self, open_session: SessionFactory) -> None:
        self._open_session = open_session
        self._exit_stack = contextlib.ExitStack()
        self._session: SignatureRunner | None = None

    def run_request(self, request: SignatureRequest, cancellation: futures.Future) -> dict[str, np.ndarray]:
        """Returns the outputs, or raises an exception if `cancellation` completes before the run does."""
        if self._session is None:
            self._session = self._exit_stack.enter_context(self._open_session())
        if cancellation.done():
            raise futures.CancelledError
        with futures.ThreadPoolExecutor(1, "cancellable-session") as executor:
            outputs = executor.submit(self._session, request)
            futures.wait([outputs, cancellation], return_when=futures.FIRST_COMPLETED)
            if not outputs.done():
                self.close()
        return outputs.result()

    def close(self) -> None:
        """Closes the session, which cancels any running request."""
        self._session = None
        self._exit_stack.close()


def make_blank_png() -> bytes:
    """Returns a black 32x32 PNG."""
    buffer = io.BytesIO()
    Image.new("RGB", (32, 32)).save(buffer, "PNG")
    return buffer.getvalue()


@trace_once
def _read_decoded_size(data: Tensor) -> Tensor:
    """Returns (height, width) as the export reads it from the header, or zeros if it rejects the image."""
    image_format = header.detect_image_format(data)
    size = header.parse_stored_size(data, image_format)
    is_decodable = (image_format != header.FORMAT_OTHER) & header.is_within_pixel_limit(size)
    return tf.where(is_decodable, size, tf.zeros_like(size))


def _count_encoded_pixels(data: bytes) -> int:
    # Pillow is faster and reads TIFF, but it rejects some files that TensorFlow decodes.
    try:
        return pillow_io.read_pixel_count(data) or int(_read_decoded_size(tf.constant(data)).numpy().prod())
    except tf.errors.InvalidArgumentError:
        return 0


@dataclass(eq=False)
class InferenceJob:
    """One image, as bytes, an array or a `TiffInput`. Jobs with the same `batch_key` can share a batch."""

    signature_name: str
    input_name: str
    image: Any
    result: futures.Future[ImageOutputs] = field(default_factory=futures.Future)
    # A separate future, since `result` cannot be cancelled once it is running.
    cancellation: futures.Future[None] = field(default_factory=futures.Future)

    def __post_init__(self) -> None:
        image = self.image
        if isinstance(image, bytes):
            shape, self.byte_count, self.pixel_count = None, len(image), _count_encoded_pixels(image)
        else:
            shape, self.byte_count, self.pixel_count = image.shape, image.nbytes, math.prod(image.shape)
        self.batch_key = (self.signature_name, shape)
        self.is_large = self.pixel_count > LARGE_IMAGE_PIXELS

    def cancel(self) -> None:
        """Cancels the job if it is queued, or if it is large and running."""
        self.result.cancel()
        if not self.cancellation.done():
            self.cancellation.set_result(None)


def create_inference_jobs(
    request: PredictRequest, band_ranges: BandRanges | None = None
) -> list[InferenceJob]:
    """Returns a job for each image of `request`, or raises `RequestError` if they have too many pixels.

    With `band_ranges`, those of a multi-band export, encoded images must be TIFFs of that many bands.
    """
    images = request.images
    if band_ranges and isinstance(images[0], bytes):
        images = [TiffInput(data, band_ranges) for data in images]
    jobs = [InferenceJob(request.signature_name, request.input_name, image) for image in images]
    if sum(job.pixel_count for job in jobs) > _MAX_REQUEST_PIXELS:
        message = f"A request's images may have at most {_MAX_REQUEST_PIXELS // 10**6} megapixels in total."
        raise RequestError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    return jobs


def _is_over_queue_limit(jobs: Collection[InferenceJob]) -> bool:
    return (
        len(jobs) > MAX_QUEUED_JOBS
        or sum(job.byte_count for job in jobs) > MAX_QUEUED_BYTES
        or sum(job.pixel_count for job in jobs) > _MAX_QUEUED_PIXELS
    )


def get_output_error(outputs: ImageOutputs) -> str:
    """Returns the error with which the export rejected an image, or "" if it did not."""
    error = outputs.get("error", b"")
    if "classes" in outputs and outputs["indices"][0] < 0:
        error = outputs["classes"][0]
    return str(error.decode(errors="replace"))


class DynamicBatcher:
    """Queues jobs, and runs them in batches on worker threads.

    Large images have a separate worker, queue limit and session, so that they cannot block small ones.

    Args:
        run_signature: Runs a batch of small images.
        open_session: Loads the export a second time, for large images.
    """

    def __init__(self, run_signature: SignatureRunner, open_session: SessionFactory) -> None:
        self._run_signature = run_signature
        self._large_image_session = CancellableSession(open_session)
        self._blank_png = make_blank_png()
        self._queue: collections.deque[InferenceJob] = collections.deque()
        self._condition = threading.Condition()
        self._is_running = True
        self._workers = [
            threading.Thread(target=self._run_worker_loop, args=[is_large], name="batches")
            for is_large in [False] * _BATCH_WORKER_COUNT + [True]
        ]

    @contextlib.contextmanager
    def run_workers(self) -> Iterator[None]:
        """Runs the workers within the context. One may outlive it in a long op; see `has_live_workers`."""
        for worker in self._workers:
            worker.start()
        try:
            yield
        finally:
            with self._condition:
                self._is_running = False
                self._condition.notify_all()
            for worker in self._workers:
                worker.join(_JOIN_TIMEOUT_SECONDS)

    def has_live_workers(self) -> bool:
        """Returns whether any worker thread is still running."""
        return any(worker.is_alive() for worker in self._workers)

    def submit_jobs(self, jobs: list[InferenceJob]) -> None:
        """Queues all of `jobs`, or raises `RequestError` and queues none if that would exceed a limit."""
        with self._condition:
            self._queue = collections.deque(job for job in self._queue if not job.result.cancelled())
            for is_large in {job.is_large for job in jobs}:
                queued_jobs = self._get_queued_jobs(is_large)
                new_jobs = [job for job in jobs if job.is_large == is_large]
                if queued_jobs and _is_over_queue_limit(queued_jobs + new_jobs):
                    raise RequestError("The queue is full. Try again later.", HTTPStatus.SERVICE_UNAVAILABLE)
            self._queue.extend(jobs)
            self._condition.notify_all()

    def _get_queued_jobs(self, is_large: bool) -> list[InferenceJob]:
        return [job for job in self._queue if job.is_large == is_large]

    def _pop_batch(self, is_large: bool) -> list[InferenceJob]:
        """Dequeues the oldest job and others with its `batch_key`, without waiting for more to arrive."""
        oldest, *others = self._get_queued_jobs(is_large)
        max_batch_size = 1 if is_large else _MAX_BATCH_JOBS
        batch = [oldest]
        pixel_count = oldest.pixel_count
        for job in others:
            if len(batch) == max_batch_size:
                break
            if job.batch_key == oldest.batch_key and pixel_count + job.pixel_count <= _MAX_BATCH_PIXELS:
                batch.append(job)
                pixel_count += job.pixel_count
        # Rounds down to a power of two, since oneDNN caches kernels and buffers for each batch size.
        del batch[2 ** (len(batch).bit_length() - 1) :]
        for job in batch:
            self._queue.remove(job)
        return [job for job in batch if job.result.set_running_or_notify_cancel()]

    def _run_worker_loop(self, is_large: bool) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._get_queued_jobs(is_large) or not self._is_running)
                if not self._is_running:
                    break
                batch = self._pop_batch(is_large)
            if batch:
                self._process_batch(batch)
        if is_large:
            self._large_image_session.close()

    def _process_batch(self, batch: list[InferenceJob]) -> None:
        """Sets each job's result. A decoding error fails the whole batch, so a failed batch is bisected."""
        try:
            rows = self._run_batch(batch)
        except Exception as error:  # every request must get a response, and the worker must keep running
            if len(batch) > 1:
                self._process_batch(batch[: len(batch) // 2])
                self._process_batch(batch[len(batch) // 2 :])
            elif isinstance(error, tf.errors.InvalidArgumentError):
                batch[0].result.set_exception(RequestError(header.CORRUPT_FILE_ERROR))
            else:
                batch[0].result.set_exception(error)
        else:
            for job, row in zip(batch, rows, strict=True):
                job.result.set_result(row)

    def _run_batch(self, batch: list[InferenceJob]) -> list[ImageOutputs]:
        images = [
            job.image.decode_values() if isinstance(job.image, TiffInput) else job.image for job in batch
        ]
        try:
            return self._run_inference(batch[0], images)
        except tf.errors.InvalidArgumentError as error:
            if len(batch) > 1 or "refused: " not in error.message:
                raise
        # An export returns an error row for a rejected image only if the batch also has a valid one.
        return self._run_inference(batch[0], [*images, self._blank_png])[:1]

    def _run_inference(self, first_job: InferenceJob, images: list[Any]) -> list[ImageOutputs]:
        inputs = np.array(images, object) if isinstance(first_job.image, bytes) else np.stack(images)
        request = SignatureRequest(first_job.signature_name, first_job.input_name, inputs)
        if first_job.is_large:
            outputs = self._large_image_session.run_request(request, first_job.cancellation)
        else:
            outputs = self._run_signature(request)
        return [{name: column[index] for name, column in outputs.items()} for index in range(len(images))]
