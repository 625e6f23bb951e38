"""The command-line entry point: dispatches to a subcommand, and reports user errors without a traceback."""

import contextlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from keras_resnet.cli import flags
from keras_resnet.cli.commands import COMMANDS
from keras_resnet.utils import console, errors
from keras_resnet.utils.errors import InputError, escape_unprintable, escape_unprintable_lines
from keras_resnet.version import __version__


def _run_command(name: str, argv: Sequence[str]) -> int | None:
    """Parses `argv` for the subcommand `name`, and runs it or prints its help."""
    command = COMMANDS[name]
    flag_values = flags.define_flags(command.flags.split())
    placeholders = command.arguments.split()
    usage = " ".join(["Usage: keras-resnet", name, *placeholders, "[flags]"])
    if {"--help", "-h", "--helpfull"}.intersection(argv):
        print(f"{usage}\n\n{command.summary}\n")
        print("\n".join(f"  --{flag:<13} {flags.get_flag_help(flag_values[flag])}" for flag in flag_values))
        return 0
    arguments = flags.parse_flags(flag_values, argv)
    if len(arguments) > len(placeholders) and not command.arguments.endswith("..."):
        raise InputError(f"Unexpected argument {arguments[len(placeholders)]!r}. {usage}")
    if len(arguments) < sum(not placeholder.startswith("[") for placeholder in placeholders):
        raise InputError(f"An argument is missing. {usage}")
    return command.run(flag_values, *arguments)


def _dispatch_command(argv: Sequence[str]) -> int | None:
    if not argv or argv[0] in ("--help", "-h", "help"):
        print("Usage: keras-resnet COMMAND [--help]\n")
        print("\n".join(f"  {name:<11} {command.summary}" for name, command in COMMANDS.items()))
        print("\nMODEL is a run directory, a .keras file, a SavedModel or a model name.")
        return 0
    if argv[0] == "--version":
        print(__version__)
        return 0
    if argv[0] not in COMMANDS:
        raise errors.make_unknown_name_error("command", argv[0], COMMANDS)
    return _run_command(argv[0], argv[1:])


def _log_diagnostic(severity: str, message: object, argv: Sequence[str]) -> None:
    """Logs `message`. Its line breaks are kept, except those inside the values that it quotes from `argv`."""
    text = escape_unprintable_lines(f"{severity}: {message}")
    for argument in argv:
        value = argument.partition("=")[2] if argument.startswith("--") else argument
        if value.strip():
            text = text.replace(escape_unprintable_lines(value), escape_unprintable(value))
    console.log_info(*text.split("\n"))


def run_cli(argv: Sequence[str]) -> int:
    """Runs the command in `argv`, which excludes the program name, and returns its exit status."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _log_diagnostic("Warning", message, argv)
            return _dispatch_command(argv) or 0
    except KeyboardInterrupt:
        return 130  # 128 + SIGINT
    except BrokenPipeError:
        # Python flushes stdout at exit, which would fail again. A notebook's stdout has no file descriptor.
        with contextlib.suppress(io.UnsupportedOperation):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # 128 + SIGPIPE
    except (InputError, OSError) as error:
        _log_diagnostic("Error", error, argv)
        return 1


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Runs the command in `argv`, or else in `sys.argv`, and exits with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a notebook's stdout is not
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run_cli(sys.argv[1:] if argv is None else argv))


def run_recipe(file: str) -> NoReturn:
    """Runs `keras-resnet train --recipe FILE` with this process's command-line flags, and exits.

    Calling it makes a recipe file executable, as in `python my_recipe.py --data photos`.

    Args:
        file: The path of the recipe file, usually `__file__`.

    Raises:
        SystemExit: Always, with the exit status of the command.

    Example:
        ```python
        RECIPE = keras_resnet.RECIPES["cifar10-fast"].changed({"epochs": 20})

        if __name__ == "__main__":
            keras_resnet.run_recipe(__file__)
        ```
    """
    main(["train", f"--recipe={file}", *sys.argv[1:]])
