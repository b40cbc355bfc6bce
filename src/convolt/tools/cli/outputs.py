"""Files that a command writes."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path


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
