"""Draws heatmaps and boxes on images, and writes the results as PNG files."""

import colorsys
import contextlib
import io
import itertools
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from anyascii import anyascii
from PIL import Image, ImageDraw, ImageFont

from keras_resnet.utils import files


class ImageWriter:
    """Writes PNG files to `directory`, named after their source images. It never overwrites a file."""

    def __init__(self, directory: Path) -> None:
        files.make_directory(directory)
        self.directory = directory

    def write_image(self, source: str | None, image: Image.Image) -> Path:
        """Writes `image` and returns its path. `source` is the input's path, or None for an in-memory input."""
        stem = Path(source).stem if source else f"image-{uuid.uuid4().hex[:8]}"
        buffer = io.BytesIO()
        image.save(buffer, "PNG", compress_level=1)
        for number in itertools.count(1):
            path = self.directory / (f"{stem}-{number}.png" if number > 1 else f"{stem}.png")
            with contextlib.suppress(FileExistsError):
                files.write_new_file(path, buffer.getvalue())
                break
        return path


def draw_heatmap(image: np.ndarray, heatmap: np.ndarray) -> Image.Image:
    """Returns a square RGB `image` blended with `heatmap` (in [0, 1]) in jet colors, at least 224 pixels wide."""
    colors = np.clip(1.5 - np.abs(4 * heatmap[..., None] - [3, 2, 1]), 0, 1) * 255
    overlay = Image.fromarray((0.55 * image + 0.45 * colors).astype(np.uint8))
    return overlay.resize((max(224, overlay.width),) * 2)


def compute_label_color(class_index: int) -> tuple[int, ...]:
    """Returns a class's RGB color, which is dark enough for white text."""
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(class_index * 0.382 % 1, 0.9, 0.75))


def draw_boxes(image: Image.Image, prediction: dict[str, Any], min_score: float = 0.0) -> Image.Image:
    """Draws the labeled xyxy boxes of `prediction` that reach `min_score` on `image`, in place, and returns it."""
    line_width = max(2, min(image.size) // 300)
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(7 * line_width)
    rows = zip(*(prediction[key] for key in ("boxes", "classes", "indices", "scores")), strict=True)
    for box, name, index, score in reversed([row for row in rows if row[3] >= min_score]):
        color = compute_label_color(index)
        label = f"{anyascii(name)} {score:.2f}"  # Pillow's default font lacks most non-ASCII glyphs
        corner = (box[0] + line_width, box[1] + line_width)
        draw.rectangle(box, outline=color, width=line_width)
        draw.rectangle(draw.textbbox(corner, label, font), fill=color)
        draw.text(corner, label, "white", font)
    return image
