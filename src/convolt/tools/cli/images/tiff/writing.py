"""Writing a block's pages as the input stored them."""

from collections.abc import Callable, Iterator
from typing import Any

from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffWriter

from convolt.tools.cli.images.orientation import swaps_axes
from convolt.tools.cli.images.pictures import Pixels
from convolt.tools.cli.images.tiff.blocks import Block
from convolt.tools.cli.images.tiff.samples import COLOUR_SAMPLES, colour_model, is_translated
from convolt.tools.cli.images.tiff.tags import copied_tags, exif_directories, write_directory


def writer_of(block: Block) -> Callable[[TiffWriter, Pixels], None]:
    """Reads what it needs now, while the input is open."""
    options = _storage(block)
    tags, directories = list(copied_tags(block)), exif_directories(block)

    def write(file: TiffWriter, planes: Pixels) -> None:
        pointers = [write_directory(file, *each) for each in directories.items()]
        bits = options.get("bitspersample")
        data = _packed_strips(planes, block.planes_axes, bits) if bits else planes
        size: dict[str, Any] = {"shape": planes.shape, "dtype": planes.dtype} if bits else {}
        file.write(data, extratags=tags + pointers, **size, **options)

    return write


def _storage(block: Block) -> dict[str, Any]:
    """Arguments of `TiffWriter.write`."""
    page, axes = block.page, block.planes_axes
    photometric = colour_model(block)
    options: dict[str, Any] = {
        "photometric": photometric,
        "volumetric": "Z" in axes,
        "subfiletype": page.subfiletype or None,
        "subifds": len(page.subifds or ()),
        "software": False,
        "metadata": None,
    }
    if "S" in axes:
        extra = block.planes_shape[axes.index("S")] - COLOUR_SAMPLES[PHOTOMETRIC(photometric)]
        meaning = EXTRASAMPLE.UNASSALPHA if block.has_palette else EXTRASAMPLE.UNSPECIFIED
        options["extrasamples"] = page.extrasamples or [meaning] * extra or None
        options["planarconfig"] = "contig" if axes[-1] == "S" else "separate"

    resolution = page.tags.valueof("XResolution"), page.tags.valueof("YResolution")
    if all(isinstance(ratio, tuple) and all(ratio) for ratio in resolution):
        options["resolution"] = resolution[::-1] if swaps_axes(block.orientation) else resolution
        options["resolutionunit"] = page.resolutionunit

    dtype = block.series.dtype
    is_packed = dtype.kind == "u" and not is_translated(block) and not block.is_mask
    if is_packed and page.bitspersample in range(9, 8 * dtype.itemsize):
        # Viewers take white from the depth, so it stays; tifffile cannot compress such samples.
        height = block.planes_shape[axes.index("Y")]
        return options | {"bitspersample": page.bitspersample, "rowsperstrip": height}
    if page.compression != COMPRESSION.NONE:
        options["compression"] = "zlib"  # lossless, and read everywhere
    if page.is_tiled and page.tilelength % 16 == page.tilewidth % 16 == 0:
        options["tile"] = page.tilelength, page.tilewidth
    return options


def _packed_strips(planes: Pixels, axes: str, bits: int) -> Iterator[bytes]:
    """tifffile swaps the bytes of a big-endian file before it packs them, which garbles them."""
    from imagecodecs import packints_encode

    for strip in planes.reshape(-1, *planes.shape[axes.index("Y") :]):
        yield bytes(packints_encode(strip.ravel(), bits, runlen=strip[0].size))
