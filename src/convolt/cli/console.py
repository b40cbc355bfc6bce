"""What the commands share in talking to their user."""

import contextlib
from collections.abc import Iterator

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130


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
