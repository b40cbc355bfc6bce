"""What the commands share: the terminal, exit statuses, `--device` and output files."""

import codecs
import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Option

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130

_IN_ASCII = {"µ": "u", "…": "~"}  # one for one, so that tables stay aligned

DeviceName = Annotated[str | None, Option(help="cpu, cuda or cuda:N; the GPU if there is one.")]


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


def find_device(name: str | None) -> torch.device:
    # Torch also counts the GPUs whose driver is too old for it.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{index}" for index in range(count)]
    if gpus and name in (None, "cuda"):
        name = gpus[0]
    if name not in (None, "cpu", *gpus):
        raise ValueError(
            f"--device {name} is not one of this machine's: {', '.join(['cpu', *gpus])}."
        )
    return torch.device(name or "cpu")


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work is done, outputs that cannot be written or would replace an input."""
    sources = {_identity(path): path for path in inputs if path}
    taken = set()
    for path in filter(None, outputs):
        identity = _identity(path)
        if identity in sources:
            raise ValueError(
                f"{path} would replace the input {sources[identity]}; write elsewhere."
            )
        if identity in taken:
            raise ValueError(f"{path} is named twice; give each output a file of its own.")
        taken.add(identity)
        try:
            if path.exists() and not path.is_file():
                raise ValueError(f"Cannot write {path}: it is not a regular file.")
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
        except OSError as error:
            raise ValueError(f"Cannot write {path}: {error.strerror}.") from error


def _identity(path: Path) -> object:
    """The same for every name of one file, through links of either kind or in another case."""
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return status.st_dev, status.st_ino


def write_atomically(path: Path, content: bytes) -> None:
    """Whatever happens, the file holds either all of `content` or what it held before."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".convolt-") as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(content)
        draft.replace(target)
