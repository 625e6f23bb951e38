"""Parsers for the cells of a table: missing values, flags, numbers and label lists.

A notation, such as the decimal separator, is determined for a whole column and never for one cell.
"""

import ast
import collections
import contextlib
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from keras_resnet.data.class_matching import FULLWIDTH_TO_ASCII
from keras_resnet.utils.errors import InputError

_NULL_PATTERN = re.compile(r"|n/?a|nan|null|-|\?|#(n/a|name\?|[a-z/0]+!)", re.IGNORECASE)  # also #DIV/0!
_FLAG_WORDS = dict.fromkeys("true t yes y x".split(), 1) | dict.fromkeys("false f no n".split(), 0)
_QUANTITY_PATTERN = re.compile(
    r"(?P<sign>[-+(]?)(?P<prefix>[$€£¥₹]?) ?(?P<number>[-+]?[\d.,' ]*\d[.,]?)(?P<exponent>[eE][-+]?\d{1,3})?"
    r"(?P<suffix> ?[%°$€£¥₹]| [^\W\d]+)?\)?",
    re.ASCII,
)
_NUMBER_PATTERNS = {  # by decimal separator
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([,' ])\d{3}(\2\d{3})*)(\.\d*)?"),
    ",": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([.' ])\d{3}(\2\d{3})*)(,\d*)?"),
}
_TYPOGRAPHIC_CHARACTERS = str.maketrans("\u2212\u2019\xa0\u202f\u2009", "-'   ") | FULLWIDTH_TO_ASCII


class Quantity(NamedTuple):
    """A numeric cell: its value under each decimal separator that can apply, and its unit, such as "%"."""

    values: dict[str, float]
    unit: str

    @property
    def value(self) -> float:
        """The value with a decimal point if that is valid, or else with a decimal comma."""
        return next(iter(self.values.values()))


def is_null_cell(cell: str) -> bool:
    """Returns whether `cell` is blank, a missing-value marker such as "N/A", or a spreadsheet error."""
    return _NULL_PATTERN.fullmatch(cell) is not None


def parse_flag_cell(cell: str) -> int | None:
    """Returns 1 for a cell such as "1.0" or "yes", 0 for "0" or "no", -1 for "-1", or else None."""
    quantity = parse_quantity(cell)
    if quantity and not quantity.unit and quantity.value in (-1, 0, 1):
        return int(quantity.value)
    return _FLAG_WORDS.get(cell.lower())


def is_flag_column(cells: Sequence[str]) -> bool:
    """Returns whether `cells` are flags or null, apart from a few isolated typing errors."""
    counts = {cell: count for cell, count in collections.Counter(cells).items() if not is_null_cell(cell)}
    invalid_cells = [cell for cell in counts if parse_flag_cell(cell) is None]
    is_isolated = all(counts[cell] == 1 and not parse_quantity(cell) for cell in invalid_cells)
    return is_isolated and 10 * len(invalid_cells) <= sum(counts.values())


def parse_quantity(cell: str) -> Quantity | None:
    """Returns the number in `cell`, or None. Parentheses mark a negative number, as in accounting."""
    match = _QUANTITY_PATTERN.fullmatch(cell.translate(_TYPOGRAPHIC_CHARACTERS))
    if not match or cell.startswith("(") != cell.endswith(")"):
        return None
    values = {}
    for separator, pattern in _NUMBER_PATTERNS.items():
        if pattern.fullmatch(match["number"]):
            digits = re.sub(rf"[^-\d{separator}]", "", match["number"]).replace(",", ".")
            value = float(digits + (match["exponent"] or ""))
            if abs(value) < 1e38:  # the range of float32
                values[separator] = -value if match["sign"] in ("-", "(") else value
    return Quantity(values, match["prefix"] + (match["suffix"] or "").strip()) if values else None


def is_numeric_column(cells: Collection[str]) -> bool:
    """Returns whether `cells` include a number, and nothing but numbers and null cells."""
    distinct_cells = [cell for cell in set(cells) if not is_null_cell(cell)]
    return bool(distinct_cells) and all(map(parse_quantity, distinct_cells))


def _infer_decimal_separator(quantities: dict[str, Quantity]) -> str | None:
    """Returns the decimal separator of a column, given its numeric cells, or None if it is ambiguous."""
    separators = {next(iter(item.values)) for item in quantities.values() if len(item.values) == 1}
    if separators:
        return separators.pop() if len(separators) == 1 else None
    if any("," in cell for cell in quantities):
        return None
    # No number format writes both "980" and "1.250", unless the point separates thousands.
    has_padded_cell = any(re.search(r"\.\d\d0", cell) for cell in quantities)
    return None if has_padded_cell and not all("." in cell for cell in quantities) else "."


def parse_number_column(cells: Sequence[str], locations: Sequence[str]) -> np.ndarray:
    """Returns the float64 value of each cell, with NaN for a non-numeric one. `locations` names the rows.

    Raises:
        InputError: If the column has several units, or does not determine the value of a cell like "1,250".
    """
    quantities = {cell: quantity for cell in dict.fromkeys(cells) if (quantity := parse_quantity(cell))}
    cell_by_unit = {item.unit: cell for cell, item in quantities.items() if item.value}
    # A currency symbol may be omitted, but "0.3" beside "25%" may be 0.3% or 30%.
    if len(cell_by_unit.keys() - {""}) > 1 or {"", "%"} <= cell_by_unit.keys():
        first_cell, second_cell, *_ = cell_by_unit.values()
        raise InputError(
            f"{locations[cells.index(second_cell)]}: {second_cell} and {first_cell} have different units. "
            "Save the column in one unit."
        )
    separator = _infer_decimal_separator(quantities)
    values = {}
    for cell, quantity in quantities.items():
        if separator is None and len(set(quantity.values.values())) > 1:
            raise InputError(
                f"{locations[cells.index(cell)]}: the {'comma' if ',' in cell else 'point'} in {cell} may mark "
                "decimals or thousands. Save the column with a decimal point and without thousands separators."
            )
        values[cell] = quantity.values[separator] if separator else quantity.value
    return np.array([values.get(cell, np.nan) for cell in cells], np.float64)


def is_bracketed(cell: str) -> bool:
    """Returns whether `cell` is written as a Python or JSON list."""
    return cell[:1] + cell[-1:] in ("[]", "{}", "()")


def detect_list_separator(cells: Collection[str]) -> str:
    """Returns the regular expression that separates the labels in `cells`, if they are lists."""
    if any(";" in cell or "|" in cell for cell in cells):
        return "[;|]"
    if any("," in cell or is_bracketed(cell) for cell in cells):
        return "[,\n]"
    return "\n" if any("\n" in cell for cell in cells) else r"[ \t]"


def _split_list_cell(cell: str, separator: str) -> list[str]:
    if is_bracketed(cell):
        # NumPy prints lists without commas, which Python would parse as one concatenated string.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(items := ast.literal_eval(re.sub(r"(?<=['\"])\s+(?=['\"])", ",", cell)), list):
                return [str(item).strip() for item in items]
        cell = cell[1:-1]
        if re.fullmatch(r"[\d.\s]*", cell):
            return cell.split()
    return [token.strip().strip("'\"") for token in re.split(separator, cell)]


def split_list_cells(cells: Collection[str], separator: str) -> dict[str, list[str]]:
    """Returns the labels in each distinct cell, without null values.

    A comma or a no-break space is part of a label, unless it joins labels that also occur separately.
    """
    tokens_by_cell = {cell: _split_list_cell(cell, separator) for cell in dict.fromkeys(cells)}
    tokens = {token for cell_tokens in tokens_by_cell.values() for token in cell_tokens}
    labels_by_token = {}
    for token in tokens:
        parts = re.split(r",\s*|\xa0", token)
        labels = parts if tokens.issuperset(parts) else [token]
        labels_by_token[token] = [label for label in labels if not is_null_cell(label)]
    return {
        cell: [label for token in cell_tokens for label in labels_by_token[token]]
        for cell, cell_tokens in tokens_by_cell.items()
    }
