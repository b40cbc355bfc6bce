"""Missing pixels stay missing, and lend their neighbours nothing."""

import numpy as np
import pytest
import tifffile

from tools.blur.blur_checks import assert_close, exact_blur, exact_blur_around, noise

LOWEST = np.finfo(np.float32).min


def save_geotiff(pixels, no_data, **tags):
    extratags = [(42113, "s", 0, no_data), (33550, "d", 3, (30.0, 30.0, 0.0))]
    tifffile.imwrite("a.tif", pixels, metadata=None, extratags=extratags, **tags)


@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [
        ("f4", "-9999", -9999),
        ("f4", "-9999.9", -9999.9),
        ("f4", "nan", np.nan),
        ("f4", "-inf", -np.inf),
        ("f4", "-3.4028234663852886e+38", LOWEST),
        ("f4", "-3.40282e+38", LOWEST),
        ("f8", "-9999", -9999),
        ("i2", "-32768.0", -32768),
        ("u1", "0", 0),
        ("u8", str(2**64 - 1), 2**64 - 1),
    ],
)
def test_a_no_data_pixel_stays_and_does_not_spread(blur, dtype, text, value):
    pixels = np.full((9, 11), 100, dtype)
    pixels[4, 5] = value
    save_geotiff(pixels, text)
    blur("a.tif")
    with tifffile.TiffFile("out/a.tif") as result:
        np.testing.assert_array_equal(result.asarray(), pixels, strict=True)
        assert result.pages[0].tags["GDAL_NODATA"].value == text
        assert result.pages[0].tags["ModelPixelScaleTag"].value == (30, 30, 0)


@pytest.mark.parametrize("channels_first", [False, True])
def test_each_band_has_its_own_holes(blur, channels_first):
    pixels = noise((7, 9, 5), np.int16)
    pixels[pixels < 8000] = -1
    axis, config = (0, "separate") if channels_first else (-1, "contig")
    save_geotiff(np.moveaxis(pixels, -1, axis), "-1", photometric=1, planarconfig=config)
    blur("a.tif")
    result = np.moveaxis(tifffile.imread("out/a.tif"), axis, -1)
    assert_close(result, exact_blur_around(pixels, pixels == -1, (1, 1, 0)))


@pytest.mark.parametrize("metadata", [None, {"axes": "TYX"}])
def test_the_first_pages_no_data_value_holds_for_its_stack(blur, metadata):
    stack = np.full((5, 20, 20), 100, np.float32)
    stack[:, 9, 9] = -9999
    tifffile.imwrite("a.tif", stack, metadata=metadata, extratags=[(42113, "s", 0, "-9999", True)])
    blur("a.tif")
    assert (tifffile.imread("out/a.tif", key=range(5)) == stack).all()


def test_an_average_does_not_become_a_hole(blur):
    pixels = np.tile(np.int16([[1, -1], [-1, 1]]), (4, 4))
    save_geotiff(pixels, "0")
    blur("a.tif")
    assert (tifffile.imread("out/a.tif") == pixels).all()


@pytest.mark.parametrize("text", ["-9999", "0.5", "nan"])
def test_a_value_that_no_pixel_can_have_marks_none(blur, text):
    pixels = noise((7, 9)) // 100 * 100
    save_geotiff(pixels, text)
    blur("a.tif")
    assert_close(tifffile.imread("out/a.tif"), exact_blur(pixels, (1, 1)))


def test_a_value_that_is_no_number_is_named(blur):
    save_geotiff(noise((7, 9)), "none")
    assert "no-data value, 'none', is not a number" in blur("a.tif", status=1).stderr


def test_the_tiles_that_a_sparse_file_lacks_are_missing(blur):
    tile = noise((16, 16), np.float32)
    size = {"shape": (16, 32), "dtype": np.float32, "tile": (16, 16), "compression": "zlib"}
    save_geotiff(iter([tile, None]), repr(float(LOWEST)), **size)
    blur("a.tif")
    pixels = np.hstack([tile, np.full_like(tile, LOWEST)])
    assert_close(tifffile.imread("out/a.tif"), exact_blur_around(pixels, pixels < 0, (1, 1)))


def test_a_palettes_no_data_index_becomes_clear(blur):
    indices, colormap = noise((7, 9)) // 64, noise((3, 256), np.uint16)
    save_geotiff(indices, "2", colormap=colormap)
    blur("a.tif")
    holes = np.dstack([indices == 2] * 3)
    with tifffile.TiffFile("out/a.tif") as result:
        exact = exact_blur_around((colormap.T >> 8)[indices], holes, (1, 1, 0))
        assert_close(result.asarray()[..., :3], exact)
        assert (result.asarray()[..., 3] == 255 * (indices != 2)).all()
        assert "GDAL_NODATA" not in result.pages[0].tags


def test_no_data_follows_a_value_that_gains_shades(blur):
    save_geotiff(np.eye(8, dtype=bool), "1", photometric="minisblack")
    blur("a.tif")
    with tifffile.TiffFile("out/a.tif") as result:
        assert (result.asarray() == 255 * np.eye(8)).all()
        assert result.pages[0].nodata == 255


def test_masks_apply_to_the_image_and_to_its_overview(blur):
    pixels = noise((16, 24, 3))
    valid = pixels[..., 0] > 60
    with tifffile.TiffWriter("a.tif", shaped=False) as file:
        for reduced, step in enumerate([1, 2]):
            file.write(pixels[::step, ::step], subfiletype=reduced)
            file.write(valid[::step, ::step], subfiletype=4 + reduced)
    blur("a.tif")
    for page, step in [(0, 1), (2, 2)]:
        holes = np.dstack([~valid[::step, ::step]] * 3)
        exact = exact_blur_around(pixels[::step, ::step], holes, (1 / step, 1 / step, 0))
        assert_close(tifffile.imread("out/a.tif", key=page), exact)
        assert (tifffile.imread("out/a.tif", key=page + 1) == valid[::step, ::step]).all()


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_nan_and_inf_do_not_spread_in_an_array(blur, dtype):
    array = noise((5, 7, 9), dtype)
    array[2, 3, 4], array[0, 0, 0] = np.nan, np.inf
    np.save("a.npy", array)
    blur("a.npy", "--layout", "DHW")
    exact = exact_blur_around(array, ~np.isfinite(array), (1, 1, 1))
    np.testing.assert_allclose(np.load("out/a.npy"), exact, atol=4 * np.finfo(dtype).eps)


def test_an_array_of_nothing_but_holes_stays_so(blur):
    np.save("a.npy", np.full((4, 5), np.nan))
    blur("a.npy")
    assert np.isnan(np.load("out/a.npy")).all()


def test_alpha_and_missing_pixels_both_weigh_the_colours(blur):
    array = noise((7, 9, 2), np.float32)
    array[3, 4, 0] = np.nan
    np.save("a.npy", array)
    blur("a.npy", "--layout", "HWA")
    grey, alpha = np.moveaxis(array, -1, 0)
    weights = alpha * np.isfinite(grey)
    exact = exact_blur(np.nan_to_num(grey) * weights, (1, 1)) / exact_blur(weights, (1, 1))
    exact[3, 4] = np.nan
    exact = np.dstack([exact, exact_blur(alpha, (1, 1))])
    np.testing.assert_allclose(np.load("out/a.npy"), exact, atol=1e-6)
