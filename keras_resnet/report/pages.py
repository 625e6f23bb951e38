"""Writes self-contained HTML pages from the package's templates."""

import os
from pathlib import Path
from typing import Any

import jinja2

from keras_resnet.utils import files, overwrite_guard
from keras_resnet.utils.errors import InputError, escape_unprintable


def resolve_page_path(path: str | os.PathLike[str], flag: str) -> Path:
    """Returns the local `path`. Raises InputError, naming `flag`, unless a page may be written there."""
    path = files.to_local_path(path, flag)
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{flag} must name an .html file, not {path}.")
    overwrite_guard.check_report_overwrite(path, flag)
    return path


def write_page(path: Path, template_name: str, context: dict[str, Any]) -> None:
    """Renders a template of report/ or tasks/ with HTML escaping, and writes it to `path` atomically."""
    loader = jinja2.ChoiceLoader([jinja2.PackageLoader("keras_resnet", name) for name in ("report", "tasks")])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["printable"] = escape_unprintable
    files.make_directory(path.parent)
    files.write_text_file(path, environment.get_template(template_name).render(context))
