"""Readers for untrusted annotation files, with limits on file size and nesting depth."""

import contextlib
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import chardet
import yaml
from lxml import etree

from keras_resnet.data import class_matching
from keras_resnet.utils import files
from keras_resnet.utils.errors import InputError

MAX_MEGABYTES_BY_FILE_TYPE = {"JSON": 1000, "table": 250, "XML": 10, "label": 10, "YAML": 1}
MAX_YAML_DEPTH = 20


def read_file_prefix(path: str, byte_count: int) -> bytes:
    """Returns the first `byte_count` bytes of a file for format sniffing, or b"" if it is unreadable.

    Null bytes are removed, so that ASCII patterns also match UTF-16 text.
    """
    try:
        with open(path, "rb") as file:
            return file.read(byte_count).replace(b"\0", b"")
    except OSError:
        return b""


def has_prefix_match(path: str, pattern: bytes, byte_count: int = 4096) -> bool:
    """Returns whether the regular expression `pattern` occurs in the first `byte_count` bytes of a file."""
    return re.search(pattern, read_file_prefix(path, byte_count)) is not None


def read_bytes(path: str, file_type: str) -> bytes:
    """Returns the content of a file that is within the size limit for `file_type`."""
    max_megabytes = MAX_MEGABYTES_BY_FILE_TYPE[file_type]
    try:
        if os.path.getsize(path) > max_megabytes * 10**6:
            raise InputError(f"{path} is over the limit of {max_megabytes} MB for {file_type} files.")
        return Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def read_text(path: str, file_type: str) -> str:
    """Returns the text of a file, decoded with its detected character encoding."""
    data = read_bytes(path, file_type)
    era = chardet.EncodingEra.MODERN_WEB
    result = chardet.detect(data, encoding_era=era, prefer_superset=True, max_bytes=len(data) + 1)
    try:
        return data.decode(result["encoding"] or "utf-8")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not text. Save it as UTF-8.") from None


def read_lines(path: str, file_type: str = "label") -> list[str]:
    """Returns the stripped, non-blank lines of a text file."""
    return [line.strip() for line in read_text(path, file_type).splitlines() if line.strip()]


def read_json(path: str, **options: Any) -> Any:
    """Returns the parsed content of a JSON file. `options` are passed to `json.loads`."""
    return files.parse_json(read_bytes(path, "JSON"), Path(path), **options)


@contextlib.contextmanager
def report_invalid_structure(location: str, format_name: str) -> Iterator[None]:
    """Converts the errors from accessing JSON content with an unexpected structure to `InputError`."""
    try:
        yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{location} is not complete {format_name}: an entry lacks {error}.") from error
    except (IndexError, ValueError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(f"{location} is not valid {format_name}: {error}.") from error


def read_xml(path: str) -> Any:
    """Returns the root element of an XML file, with lowercase tags and no namespaces.

    lxml limits the nesting depth to 256 levels.
    """
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path, "XML"), parser)
    except etree.XMLSyntaxError as error:
        raise InputError(f"{path} is not well-formed XML: {error.msg}.") from error
    dtd = root.getroottree().docinfo.internalDTD
    if dtd is not None and dtd.entities():
        raise InputError(f"{path} declares XML entities, which are not expanded. Inline their values.")
    for element in root.iter(etree.Element):
        element.tag = element.tag.rpartition("}")[2].rpartition(":")[2].lower()
    return root


def read_yaml(path: str) -> Any:
    """Returns the content of a YAML file. Scalars stay strings, which preserves class names like "no" or "007"."""
    text, depth = read_text(path, "YAML"), 0
    try:
        for event in yaml.parse(text, yaml.BaseLoader):
            if isinstance(event, yaml.AliasEvent):
                raise InputError(f"{path} uses YAML aliases, which are not expanded. Inline their values.")
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_YAML_DEPTH:
                raise InputError(f"{path} is nested more than {MAX_YAML_DEPTH} levels deep.")
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error


def parse_class_name(value: object) -> str:
    """Returns an annotation's class name as a stripped, normalized string. JSON's null is empty."""
    return "" if value is None else class_matching.normalize_name(str(value).strip())


def parse_coordinate(value: object, location: str) -> float:
    """Returns `value` as a finite float. `location` identifies the annotation in the error message."""
    try:
        if math.isfinite(coordinate := float(str(value))):
            return coordinate
    except ValueError:
        pass
    raise InputError(f"{location}: {value!r} is not a coordinate. Write a number such as 12 or 12.5.")


def parse_coordinates(values: Iterable[object], location: str) -> list[float]:
    """Returns `values` as finite floats. `location` identifies the annotation in the error message."""
    return [parse_coordinate(value, location) for value in values]
