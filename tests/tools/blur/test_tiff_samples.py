"""TIFF's bit depths, palettes and compressions."""

import os

import numpy as np
import pytest
import tifffile
from PIL import Image

from tools.blur.blur_checks import assert_blurred, assert_close, exact_blur, noise

imagecodecs = pytest.importorskip("imagecodecs")


def save_packed(values, bits, **tags):
    strip = imagecodecs.packints_encode(values.ravel(), bits, runlen=values[0].size)
    size = {"shape": values.shape, "dtype": values.dtype, "rowsperstrip": len(values)}
    tifffile.imwrite("a.tif", iter([strip]), bitspersample=bits, metadata=None, **size, **tags)


@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize(
    ("bits", "shape"), [(10, (7, 9)), (12, (7, 9)), (12, (7, 9, 3)), (14, (7, 9)), (20, (7, 9))]
)
def test_a_depth_above_8_bits_is_kept(blur, bits, shape, byteorder):
    values = (noise(shape, float) * 2**bits).astype(np.uint16 if bits < 16 else np.uint32)
    save_packed(values, bits, byteorder=byteorder)
    blur("a.tif")
    with tifffile.TiffFile("out/a.tif") as result:
        assert result.pages[0].bitspersample == bits
        assert_blurred(result.asarray(), values, (1, 1, 0)[: len(shape)])


def test_24_bit_integers_are_not_misread(blur):
    save_packed(noise((7, 9), np.uint32) >> 8, 24)
    assert "its integers have 24 bits" in blur("a.tif", status=1).stderr


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 7])
@pytest.mark.parametrize("photometric", [0, 1])
def test_a_depth_below_8_bits_keeps_its_brightness(blur, bits, photometric):
    values = noise((7, 9)) >> (8 - bits)
    save_packed(values, bits, photometric=photometric, extratags=[(281, "H", 1, 2**bits - 1)])
    blur("a.tif")
    with tifffile.TiffFile("out/a.tif") as result:
        assert_close(result.asarray(), exact_blur(values / (2**bits - 1) * 255, (1, 1)))
        assert result.pages[0].photometric == photometric
        assert "MaxSampleValue" not in result.pages[0].tags


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_a_palette_of_any_depth(blur, bits):
    indices, colours = noise((7, 9)) >> (8 - bits), noise((2**bits, 3))
    colormap = (320, "H", colours.size, colours.T.ravel().astype(np.uint16) * 257)
    save_packed(indices, bits, photometric="palette", extratags=[colormap])
    blur("a.tif")
    assert_blurred(Image.open("out/a.tif"), colours[indices], (1, 1, 0))


def test_a_16_bit_palette_gives_16_bit_colours(blur):
    values, ramp = noise((7, 9), np.uint16) >> 6, np.arange(2**16, dtype=np.uint16)
    tifffile.imwrite("a.tif", values, photometric="palette", colormap=np.stack([ramp] * 3))
    blur("a.tif")
    assert_blurred(tifffile.imread("out/a.tif"), np.stack([values] * 3, -1), (1, 1, 0))


def test_each_page_has_its_own_palette(blur):
    pages = [Image.fromarray(noise((7, 9, 3)) // step).quantize() for step in (1, 2, 3)]
    pages[0].save("a.tif", save_all=True, append_images=pages[1:])
    blur("a.tif")
    shown = np.stack([page.convert("RGB") for page in pages])
    assert_blurred(tifffile.imread("out/a.tif"), shown, (0, 1, 1, 0))


def test_a_palette_image_from_tifffile_stays_readable(blur):
    colormap = noise((3, 256), np.uint16)
    tifffile.imwrite("a.tif", noise((7, 9)), colormap=colormap, metadata={"axes": "YX"})
    blur("a.tif")
    colours = (colormap.T >> 8).astype(np.uint8)
    assert_blurred(tifffile.imread("out/a.tif"), colours[noise((7, 9))], (1, 1, 0))


@pytest.mark.parametrize(
    ("dtype", "tags"),
    [
        (np.uint16, {"compression": "lzw", "predictor": True, "rowsperstrip": 8}),
        (np.float32, {"compression": "zstd", "predictor": True}),
        (np.float32, {"compression": "lerc"}),
        (np.uint8, {"compression": "packbits", "bigtiff": True}),
        (np.uint8, {"compression": "jpeg", "tile": (16, 16)}),
    ],
)
def test_any_compression_comes_out_lossless(blur, dtype, tags):
    tifffile.imwrite("a.btf", noise((2, 23, 19, 3), dtype), photometric="rgb", **tags)
    blur("a.btf")
    with tifffile.TiffFile("a.btf") as source, tifffile.TiffFile("out/a.btf") as result:
        assert_blurred(result.asarray(), source.asarray(), (0, 1, 1, 0))
        assert result.pages[0].compression == tifffile.COMPRESSION.ADOBE_DEFLATE
        assert result.is_bigtiff == source.is_bigtiff


@pytest.mark.parametrize(
    ("compression", "mode", "shown"),
    [
        ("tiff_lzw", "1", "L"),
        ("tiff_lzw", "P", "RGB"),
        ("tiff_lzw", "CMYK", "CMYK"),
        ("group4", "1", "L"),
        ("jpeg", "L", "L"),
        ("jpeg", "RGB", "RGB"),
        ("jpeg", "YCbCr", "RGB"),
        ("jpeg", "CMYK", "CMYK"),
    ],
)
def test_libtiffs_files_come_out_as_it_shows_them(blur, compression, mode, shown):
    Image.fromarray(noise((16, 24, 3))).convert(mode).save("a.tif", compression=compression)
    blur("a.tif")
    pixels = np.array(Image.open("a.tif").convert(shown))
    assert_blurred(Image.open("out/a.tif"), pixels, (1, 1, 0)[: pixels.ndim])


def test_damaged_lzw_is_named(blur):
    Image.fromarray(noise((70, 90))).save("a.tif", compression="tiff_lzw")
    with open("a.tif", "r+b") as file:
        file.seek(100)
        file.write(b"\xff" * 100)
    assert "a.tif: it cannot be decoded" in blur("a.tif", status=1).stderr


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
@pytest.mark.parametrize("tile", [None, (64, 64)])
def test_a_truncated_file_is_not_filled_in(blur, compression, tile):
    tifffile.imwrite("a.tif", noise((128, 128, 3)), compression=compression, tile=tile)
    os.truncate("a.tif", os.path.getsize("a.tif") * 85 // 100)
    assert "it is damaged or incomplete" in blur("a.tif", status=1).stderr


def test_pixels_that_lerc_hides_do_not_become_zeros(blur):
    strip = imagecodecs.lerc_encode(noise((8, 8), np.float32), masks=noise((8, 8)) > 50)
    tifffile.imwrite("a.tif", iter([strip]), shape=(8, 8), dtype=np.float32, compression="lerc")
    assert "LERC compression hides missing pixels" in blur("a.tif", status=1).stderr
