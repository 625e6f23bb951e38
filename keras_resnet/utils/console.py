"""Log messages and progress bars, written to standard error."""

import sys
from typing import Any

from tqdm import tqdm

from keras_resnet.utils.errors import escape_unprintable


def log_info(*lines: str) -> None:
    """Writes each argument as one line, escaping any control characters that file or class names contain."""
    tqdm.write("\n".join(map(escape_unprintable, lines)), file=sys.stderr)


class _ProgressLogStream:
    """A tqdm output stream that writes each update as a separate line, for log files."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def create_progress_bar(description: str, total: int | None, unit: str = "img", **options: Any) -> tqdm:
    """Returns a tqdm bar that appears only after a delay, and updates rarely if standard error is not a terminal.

    `options` are passed to `tqdm`.
    """
    if sys.stderr.isatty():
        options.update(delay=1, mininterval=0.3, dynamic_ncols=True)
    else:
        options.update(delay=10, mininterval=20, maxinterval=60, file=_ProgressLogStream(), position=0)
    return tqdm(desc=escape_unprintable(description), total=total, unit=unit, leave=False, **options)


def log_skipped(errors: dict[str, str]) -> None:
    """Logs one line per skipped example. `errors` maps each example's name to the reason."""
    for name, error in errors.items():
        log_info(f"Skipped {name}: {error}")
