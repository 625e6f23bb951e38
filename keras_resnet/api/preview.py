"""`inspect --preview`: a self-contained page of sample images with their labels. Needs no TensorFlow."""

import base64
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from keras_resnet.analysis.preview_samples import load_thumbnail, select_samples
from keras_resnet.config.preprocessing import InputRange, is_per_band
from keras_resnet.data import class_matching
from keras_resnet.data.formats.candidates import DataOptions, format_flags
from keras_resnet.data.intensity_statistics import estimate_file_value_range
from keras_resnet.data.manifest import Manifest
from keras_resnet.report import pages
from keras_resnet.report.problems import select_problems
from keras_resnet.tasks.preview import TaskPreview
from keras_resnet.tasks.registry import get_task_preview
from keras_resnet.utils.errors import format_truncated

# These bound the size of the page.
_MAX_SPLITS, _MAX_LEGEND_ROWS, _MAX_PROBLEMS = 6, 300, 100


@dataclass(frozen=True, eq=False)
class _PreviewSplit:
    """A split, with the index in the legend of each of its classes."""

    name: str
    manifest: Manifest
    legend_indices: Sequence[int]


def write_preview(
    path: Path, summary: dict[str, Any], manifests: dict[str, Manifest], options: DataOptions
) -> None:
    """Writes the preview page.

    Args:
        path: The output file, from `pages.resolve_page_path`.
        summary: The result of `inspect_dataset`.
        manifests: The validated splits by name. The first defines the classes and the value range.
        options: The options that the dataset was read with.
    """
    preview = get_task_preview(summary["task"])
    non_empty = [(name, manifest) for name, manifest in manifests.items() if len(manifest)]
    class_names, splits = _match_split_classes(non_empty[:_MAX_SPLITS])
    value_range = estimate_file_value_range(splits[0].manifest.paths, summary["channels"])
    sections = [_render_split(split, preview, value_range) for split in splits]
    image_directories = {
        os.path.dirname(sample["path"]) for section in sections for sample in section["samples"]
    }
    root = os.path.commonpath([summary["data"], *image_directories])
    context = {
        "title": f"Preview of {os.path.basename(summary['data'])}",
        "summary": summary,
        "flags": format_flags(options.to_flags()),
        "image_counts": {name: len(manifest) for name, manifest in manifests.items()},
        "value_range": _format_value_range(value_range),
        "problems": select_problems(summary["problems"], _MAX_PROBLEMS),
        "preview": preview,
        "class_names": class_names,
        "legend": _build_legend(splits, sections, preview, len(class_names)),
        "sections": sections,
        "to_relative_path": lambda image_path: os.path.relpath(image_path, root),
        "to_data_url": _to_data_url,
    }
    pages.write_page(path, "preview.html", context)


def _match_split_classes(manifests: list[tuple[str, Manifest]]) -> tuple[list[str], list[_PreviewSplit]]:
    """Returns the legend's classes, which are the first split's and then any that match none, and the splits."""
    class_names: list[str] = []
    splits = []
    for name, manifest in manifests:
        label_offset = class_matching.infer_label_offset(manifest.class_names)
        matches = class_matching.find_class_indices(manifest.class_names, class_names, label_offset)
        legend_indices = []
        for class_name, match in zip(manifest.class_names, matches, strict=True):
            legend_indices.append(len(class_names) if match is None else match)
            if match is None:
                class_names.append(class_name)
        splits.append(_PreviewSplit(name, manifest, legend_indices))
    return class_names, splits


def _render_split(split: _PreviewSplit, preview: TaskPreview, value_range: InputRange) -> dict[str, Any]:
    """Returns the template variables of a split's section. A sample that fails to decode has no thumbnail."""
    manifest, samples = split.manifest, []
    indices = select_samples(
        preview.iter_strata(manifest), preview.min_sample_count, preview.max_sample_count
    )
    for index in sorted(indices):
        sample = {"path": manifest.paths[index], "size": manifest.image_sizes[index].tolist()}
        try:
            thumbnail = load_thumbnail(manifest.paths[index], value_range, preview.thumbnail_size)
        except OSError:
            samples.append(sample)
            continue
        label = preview.render_label(manifest, index, thumbnail.image, split.legend_indices)
        samples.append(sample | {"thumbnail": thumbnail, "label": label})
    return {"split": split, "samples": samples}


def _build_legend(
    splits: list[_PreviewSplit], sections: list[dict[str, Any]], preview: TaskPreview, class_count: int
) -> dict[str, Any]:
    """Returns each split's cell by legend index, and its unscored count. The samples' classes have priority."""
    sampled_indices = {
        section["split"].legend_indices[item.class_index]
        for section in sections
        for sample in section["samples"]
        if "label" in sample
        for item in sample["label"].items
    }
    indices = sorted(range(class_count), key=lambda index: index not in sampled_indices)[:_MAX_LEGEND_ROWS]
    columns = [
        dict(zip(split.legend_indices, preview.format_class_stats(split.manifest), strict=True))
        for split in splits
    ]
    return {
        "rows": {index: [column.get(index, "0") for column in columns] for index in sorted(indices)},
        "unscored_counts": [preview.count_unscored(split.manifest) for split in splits],
    }


def _format_value_range(value_range: InputRange) -> str:
    """Returns the values that the model maps to black and white, or "" if it stores none."""
    ranges = value_range if is_per_band(value_range) else (value_range,)
    if not any(ranges):
        return ""
    return format_truncated(
        (f"{bounds[0]:.6g} to {bounds[1]:.6g}" if bounds else "unscaled" for bounds in ranges), 20
    )


def _to_data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85, subsampling=0, comment=b"")
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
