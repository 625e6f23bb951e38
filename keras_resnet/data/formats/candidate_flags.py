"""The command-line flags that select one candidate among the others in a tree."""

from collections.abc import Iterator

from keras_resnet.data.formats.candidate_selection import Candidates, CandidateSelection
from keras_resnet.data.formats.candidates import DataFlags, DatasetCandidate, ScanContext


def _list_source_flags(
    candidate: DatasetCandidate, others: Candidates, scan: ScanContext
) -> Iterator[DataFlags]:
    """Yields flags that may select `candidate` among `others`, which have other sources, simplest first."""
    if scan.file:
        yield {}
        return
    if candidate.format == "table" and (scan.options.labels or not others):
        yield {}
    if others and all(other.task != candidate.task for other in others):
        yield {"task": candidate.task}
    if root := candidate.dataset_root:
        if root != scan.tree.root.path:
            yield {"data": root}
        yield {"data": root, "labels": "folders", **candidate.cli_flags}
    elif candidate.format not in ("masks", *(other.format for other in others)):
        yield {"labels": candidate.format}
    other_sources = {source for other in others for source in other.sources}
    unique_sources = (source for source in candidate.sources if source not in other_sources)
    yield {"labels": scan.tree.to_relative_path(next(unique_sources, candidate.sources[0]))}


def _get_column_flags(candidate: DatasetCandidate, others: Candidates, scan: ScanContext) -> DataFlags:
    """Returns the flags that select `candidate` among `others`, which read the same table."""
    flags = candidate.cli_flags
    required = {name for name in flags for other in others if other.cli_flags.get(name) != flags[name]}
    if candidate.warning:
        required.add("label_column")
    is_task_ambiguous = any({**other.cli_flags, "task": candidate.task} == flags for other in others)
    if "label_column" in required and not is_task_ambiguous:
        required.discard("task")
    return {name: value for name, value in flags.items() if name in required or getattr(scan.options, name)}


def _get_retained_flags(candidate: DatasetCandidate, scan: ScanContext) -> DataFlags:
    """Returns the user's flags that apply to `candidate`."""
    names = ["image_pattern", "label_pattern"]
    if any(map(scan.is_requested, candidate.sources)):
        names.append("labels")
    if candidate.task == "segmentation":
        names.append("mask_values")
        if scan.options.task == candidate.task:  # Polygons are otherwise read as boxes.
            names.append("task")
    return {"data": scan.file or scan.tree.root.path, **scan.options.to_flags(*names)}


def list_candidate_flags(candidate: DatasetCandidate, selection: CandidateSelection) -> list[DataFlags]:
    """Returns sets of flags that may select `candidate`, simplest first."""
    scan, candidates = selection.scan, selection.candidates
    flags = _get_retained_flags(candidate, scan)
    if candidate.format == "table":
        others = [item for item in candidates if item.sources == candidate.sources and item is not candidate]
        flags |= _get_column_flags(candidate, others, scan)
    others = [other for other in candidates if other.sources != candidate.sources]
    flag_sets = [flags | extra for extra in _list_source_flags(candidate, others, scan)]
    return [flags, *flag_sets] if scan.options.image_pattern else flag_sets
