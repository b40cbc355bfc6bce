"""Files that a command writes."""

import tempfile
from collections.abc import Iterable
from pathlib import Path


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work is done, outputs that cannot be written or would replace an input."""
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        target = path.resolve()
        if target in taken:
            raise ValueError(f"{path} is named twice; give each output a file of its own.")
        taken.add(target)
        try:
            if path.exists() and not path.is_file():
                raise ValueError(f"Cannot write {path}: it is not a regular file.")
            tempfile.TemporaryFile(dir=target.parent).close()
        except OSError as error:
            raise ValueError(f"Cannot write {path}: {error.strerror}.") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Whatever happens, the file holds either all of `content` or what it held before."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".convolt-") as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(content)
        draft.replace(target)
