"""Telling a file's format."""

from pathlib import Path

from convolt.cli.images import jpeg, npy, png, tiff
from convolt.cli.images.pictures import Format

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".npy")

_SIGNATURES: dict[bytes, Format] = {
    png.SIGNATURE: png,
    b"\xff\xd8\xff": jpeg,
    b"II": tiff,
    b"MM": tiff,
    b"\x93NUMPY": npy,
}


def format_of(path: Path) -> Format:
    """By the content, since many a `.png` is a JPEG."""
    if not path.is_file():
        raise ValueError("it is not a regular file." if path.exists() else "it does not exist.")
    # Camera raw files, among others, pass for TIFFs but cannot be written as such.
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"its name must end in one of: {', '.join(SUFFIXES)}.")
    with path.open("rb") as file:
        start = file.read(max(map(len, _SIGNATURES)))
    for signature, file_format in _SIGNATURES.items():
        if start.startswith(signature):
            return file_format
    raise ValueError("it is not a PNG, JPEG, TIFF or .npy file.")
