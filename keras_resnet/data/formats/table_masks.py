"""Segmentation datasets whose table pairs each image with a mask file."""

import collections
from dataclasses import replace
from pathlib import Path

from keras_resnet.data.formats import file_tree, mask_sniffing, masks, table_cells, table_columns
from keras_resnet.data.formats.candidates import DatasetCandidate, ImageLabelPair, ScanContext
from keras_resnet.data.formats.csv_reader import LabelTable
from keras_resnet.data.formats.file_tree import DirectoryTree
from keras_resnet.data.formats.image_lookup import ImageResolver
from keras_resnet.data.formats.joined_table import JoinedTable
from keras_resnet.image import file_listing
from keras_resnet.utils.errors import InputError


def _is_file_column(table: LabelTable, name: str) -> bool:
    index = table.columns.index(name)
    cells = [row[index] for row in table.rows if not table_cells.is_null_cell(row[index])]
    return bool(cells) and all(map(file_listing.has_image_suffix, cells))


def _list_mask_columns(table: LabelTable, label_column: str | None) -> list[str]:
    """Returns the columns of file names that the user or the header identifies as labels, or else the second."""
    if label_column:
        names = [name for name in table.columns if name.casefold() == label_column.casefold()]
    elif table.has_header:
        names = [name for name in table.columns if file_tree.has_any_word(name, file_tree.MASK_WORDS)]
    else:
        names = table.columns[1:2]
    return [name for name in names if _is_file_column(table, name)]


def _resolve_masks(scan: ScanContext, table: JoinedTable, mask_column: str) -> dict[int, str]:
    """Returns the mask path of each row that names a mask, by row index."""
    tree = DirectoryTree(Path(scan.tree.root.path))  # Masks may have been removed from `scan.tree`.
    tree.exclude_images(set(table.paths))
    resolver, cells, paths = ImageResolver(tree), table.columns[mask_column], {}
    indices_by_split = collections.defaultdict(list)
    for index, split in enumerate(table.splits):
        if not table_cells.is_null_cell(cells[index]):
            indices_by_split[split].append(index)
    for split, indices in indices_by_split.items():
        split_paths, error = resolver.resolve_paths([cells[index] for index in indices], (split,))
        if error:
            raise InputError(error)
        for index, path in zip(indices, split_paths, strict=True):
            if not path:
                raise InputError(
                    f"{table.locations[index]}: there is no mask {cells[index]!r}. Correct the name."
                )
            paths[index] = path
    return paths


def _build_candidate(scan: ScanContext, table: JoinedTable, mask_column: str) -> DatasetCandidate | None:
    mask_paths = _resolve_masks(scan, table, mask_column)
    if not mask_paths or not (table.has_header or mask_sniffing.is_mostly_masks(list(mask_paths.values()))):
        return None
    # With a row for each of an image's masks, a label column names the class of each mask.
    names = [name for name in table.columns if name != mask_column and table_columns.is_label_header(name)]
    class_columns = names[:1] if table.has_repeated_images else []
    pairs: dict[str, ImageLabelPair] = {}
    for index, path in enumerate(table.paths):
        pair = pairs.setdefault(path, ImageLabelPair(path, {}, table.splits[index]))
        if index in mask_paths:
            pair.label_files[mask_paths[index]] = "".join(table.get_cells(index, class_columns))
    candidate = masks.build_paired_candidate(scan, list(pairs.values()))
    missing = [f"Skipped {row}: {reason}" for rows in table.missing.values() for row, reason in rows.items()]
    return replace(
        candidate,
        format="table",
        sources=table.files,
        label_files=[*candidate.label_files, *table.files],
        # The table supersedes any pairing of the same masks by name.
        merged_sources=candidate.sources,
        detail=f"the mask files in column {mask_column}",
        error=table.ambiguity_error or candidate.error,
        cli_flags={"label_column": mask_column, "task": "segmentation"},
        notes=[*candidate.notes, *missing, *table.describe_unread_columns([mask_column, *class_columns])],
    )


def find_mask_file_candidates(scan: ScanContext, tables: dict[str, LabelTable]) -> list[DatasetCandidate]:
    """Returns a candidate for each column of mask files in `tables`, which holds the table of each split."""
    if scan.options.task in table_columns.IMAGE_LEVEL_TASKS:
        return []
    label_column, candidates = scan.options.label_column, []
    mask_columns = max((_list_mask_columns(table, label_column) for table in tables.values()), key=len)
    for mask_column in mask_columns:
        joined = JoinedTable()
        for split, table in tables.items():
            # The masks themselves may match more file names than the images do.
            names = [
                *table.image_columns,
                *(name for name in table.columns[:3] if _is_file_column(table, name)),
            ]
            if image_column := next((name for name in names if name not in mask_columns), None):
                joined.append_rows(scan, table, image_column, split)
        if mask_column in joined.columns and (candidate := _build_candidate(scan, joined, mask_column)):
            candidates.append(candidate)
    for candidate in candidates:
        scan.tree.exclude_images(set(candidate.label_files))
    return candidates
