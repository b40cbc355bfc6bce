"""What the commands share in talking to their user."""

import codecs
import contextlib
import io
import sys
from collections.abc import Iterator

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130

_IN_ASCII = {"µ": "u", "…": "~"}  # one for one, so that tables stay aligned


def tolerate_any_encoding() -> None:
    """Print a stand-in for each character that the terminal lacks, where Python would raise."""
    codecs.register_error("convolt", _stand_in)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="convolt")


def _stand_in(error: UnicodeError) -> tuple[str | bytes, int]:
    assert isinstance(error, UnicodeEncodeError)
    character = error.object[error.start]
    if "\udc80" <= character <= "\udcff":  # a byte of a file's name that Python could not decode
        return character.encode("ascii", "surrogateescape"), error.start + 1
    return _IN_ASCII.get(character, "?"), error.start + 1


def plain_console(*, stderr: bool = False) -> Console:
    """Names and messages are the user's text, not Rich's markup."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def progress_bar(console: Console, *, auto_refresh: bool = True) -> Progress:
    """Shown on a terminal only, and cleared at the end."""
    return Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=auto_refresh,
        transient=True,
        disable=not console.is_terminal,
    )


@contextlib.contextmanager
def refusing_bad_usage() -> Iterator[None]:
    """End the command with the message of an error in its arguments."""
    try:
        yield
    except (OSError, ValueError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(BAD_USAGE) from error
