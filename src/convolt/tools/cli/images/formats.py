"""Telling a file's format."""

import re
from pathlib import Path

from convolt.tools.cli.images import bmp, jpeg, nifti, npy, png, tiff, webp
from convolt.tools.cli.images.pictures import Format

FORMAT_NAMES = "PNG, JPEG, WebP, BMP, TIFF, NIfTI or .npy"

_NIFTI_SUFFIXES = (".nii", ".nii.gz")
_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".bmp"),
    *(".tif", ".tiff", ".btf", ".tf2", ".tf8", ".npy", *_NIFTI_SUFFIXES),
)

_SIGNATURES: dict[bytes, Format] = {
    png.SIGNATURE: png,
    b"\xff\xd8\xff": jpeg,
    b"RIFF....WEBP": webp,
    b"BM": bmp,
    b"II|MM": tiff,
    b"\x93NUMPY": npy,
}


def has_known_suffix(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def format_of(path: Path) -> Format:
    """By the content where that tells, since many a `.png` is a JPEG."""
    if not path.is_file():
        raise ValueError("it is not a regular file." if path.exists() else "it does not exist.")
    # Camera raw files, among others, pass for TIFFs but cannot be written as such.
    if not has_known_suffix(path):
        raise ValueError(f"its name must end in one of: {', '.join(_SUFFIXES)}.")
    if path.name.lower().endswith(_NIFTI_SUFFIXES):
        return nifti
    with path.open("rb") as file:
        start = file.read(max(map(len, _SIGNATURES)))
    for signature, file_format in _SIGNATURES.items():
        if re.match(signature, start, re.DOTALL):
            return file_format
    raise ValueError(f"it is not a {FORMAT_NAMES} file.")
