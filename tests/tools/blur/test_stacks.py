"""TIFF files and NumPy arrays, whose axes have to be told apart."""

import numpy as np
import pytest
import tifffile
from matplotlib import colormaps
from PIL import Image

from tools.blur.blur_checks import assert_blurred, assert_close, exact_blur_with_alpha, noise

GREY = {"photometric": "minisblack"}


@pytest.mark.parametrize(
    ("shape", "tags", "layout", "sigma"),
    [
        ((7, 9), {"compression": "zlib", "byteorder": ">"}, "DHW", (1, 1)),
        ((7, 9, 3), {"photometric": "rgb"}, "DHW", (1, 1, 0)),
        ((3, 7, 9), {"photometric": "rgb", "planarconfig": "separate"}, None, (0, 1, 1)),
        ((7, 9, 4), {"photometric": "separated"}, None, (1, 1, 0)),
        ((3, 7, 4), GREY | {"metadata": None}, None, (0, 1, 1)),
        ((3, 7, 4), GREY | {"metadata": None}, "DHW", (1, 1, 1)),
        ((7, 9, 5), GREY, "hwc", (1, 1, 0)),
        ((5, 1, 7, 9), GREY, "FCHW", (0, 0, 1, 1)),
        ((1, 7, 9), GREY, None, (0, 1, 1)),
        ((7, 9, 5), GREY | {"metadata": {"axes": "YXC"}}, None, (1, 1, 0)),
        ((7, 9, 5), GREY | {"planarconfig": "contig"}, None, (1, 1, 0)),
        ((7, 9, 5), GREY | {"planarconfig": "contig"}, "DHW", (1, 1, 1)),
        ((7, 9), GREY, "NW", (0, 1)),
        ((5, 16, 16), GREY | {"volumetric": True, "metadata": None}, None, (1, 1, 1)),
        ((5, 7, 9), GREY | {"truncate": True}, "DHW", (1, 1, 1)),
        ((5, 7, 9), {"metadata": {"axes": "ZYX"}}, None, (1, 1, 1)),
        ((5, 7, 9), {"metadata": {"axes": "ZYX"}}, "FHW", (0, 1, 1)),
        ((5, 7, 9, 3), {"photometric": "rgb"}, "DHW", (1, 1, 1, 0)),
        ((5, 7, 9, 3), {"photometric": "rgb"}, "DHWC", (1, 1, 1, 0)),
    ],
)
def test_a_tiffs_axes_come_from_its_tags_or_the_layout(blur, shape, tags, layout, sigma):
    pixels = noise(shape, np.uint16)
    tifffile.imwrite("a.tif", pixels, **tags)
    blur("a.tif", *(["--layout", layout] if layout else []))
    with tifffile.TiffFile("a.tif") as source, tifffile.TiffFile("out/a.tif") as result:
        assert_blurred(result.asarray(), pixels, sigma)
        assert result.series[0].axes == source.series[0].axes
        for tag in ("photometric", "planarconfig", "compression"):
            assert getattr(result.pages[0], tag) == getattr(source.pages[0], tag)


@pytest.mark.filterwarnings("ignore:.*stored as RGB")
@pytest.mark.parametrize(
    ("layout", "metadata", "sigma"),
    [
        (None, {}, (0, 1, 1)),
        ("CHW", {}, (0, 1, 1)),
        ("FHW", {}, (0, 1, 1)),
        ("DHW", {}, (1, 1, 1)),
        (None, {"axes": "ZYX"}, (1, 1, 1)),
        ("FHW", None, (0, 1, 1)),
        ("CHW", None, (0, 1, 1)),
        (None, None, (0, 1, 1)),
        (None, {"axes": "SYX"}, (0, 1, 1)),
    ],
)
def test_a_fourth_plane_is_not_taken_for_alpha(blur, layout, metadata, sigma):
    stack = noise((4, 64, 64), np.uint16)
    stack[3, 8:] = 0
    tags = {"photometric": "rgb", "planarconfig": "separate"}  # what tifffile picks for this shape
    tifffile.imwrite("a.tif", stack, metadata=metadata, **tags)
    blur("a.tif", *(["--layout", layout] if layout else []))
    assert_blurred(tifffile.imread("out/a.tif"), stack, sigma)


@pytest.mark.parametrize(
    ("shape", "tags"),
    [
        ((32, 32, 5), GREY),
        ((8, 9, 20), GREY),
        ((7, 9, 4), {"photometric": "rgb"}),
        ((7, 9, 4), {"photometric": "rgb", "ome": True}),
        ((7, 9, 4), {"photometric": "rgb", "metadata": None}),
        ((7, 9, 4), {"photometric": "rgb", "metadata": {"axes": "YXS"}}),
        ((7, 9, 5), GREY | {"metadata": {"axes": "HWC"}}),  # not tifffile's letters
    ],
)
def test_an_array_with_unnamed_axes_is_ambiguous(blur, shape, tags):
    pixels = noise(shape, np.uint16)
    tifffile.imwrite("a.tif", pixels, **tags)
    assert f"shape {shape} is ambiguous" in blur("a.tif", status=1).stderr
    blur("a.tif", "--layout", "HWC")
    assert_blurred(tifffile.imread("out/a.tif"), pixels, (1, 1, 0))


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("a.tif", np.uint8, []),
        ("a.tif", np.uint16, ["--layout", "HWA"]),
        ("a.npy", np.uint16, ["--layout", "HWA"]),
    ],
)
def test_an_array_with_alpha(blur, name, dtype, options):
    save, load = (np.save, np.load) if name == "a.npy" else (tifffile.imwrite, tifffile.imread)
    save(name, noise((7, 9, 4), dtype))
    blur(name, *options)
    assert_close(load(f"out/{name}"), exact_blur_with_alpha(noise((7, 9, 4), dtype)))


@pytest.mark.parametrize("tags", [{}, {"metadata": None, "software": "a scanner"}])
def test_the_layout_overrules_a_tiffs_alpha(blur, tags):
    tifffile.imwrite("a.tif", noise((7, 9, 4)), **tags)
    blur("a.tif", "--layout", "HWC")
    assert_blurred(tifffile.imread("out/a.tif"), noise((7, 9, 4)), (1, 1, 0))


@pytest.mark.parametrize("layout", ["HW", "HWC", "NCHW"])
def test_a_layout_that_does_not_fit_a_stack_is_not_ignored(blur, layout):
    tifffile.imwrite("a.tif", noise((5, 7, 9, 3)), photometric="rgb")
    assert "does not fit its axes, FHWC" in blur("a.tif", "--layout", layout, status=1).stderr


def test_an_imagej_hyperstack_keeps_its_axes_and_voxel_size(blur):
    pixels = noise((2, 5, 2, 7, 9), np.float32)
    metadata = {"axes": "TZCYX", "spacing": 2.5, "unit": "um", "Info": "notes"}
    tifffile.imwrite("a.tif", pixels, imagej=True, metadata=metadata, resolution=(4, 8))
    blur("a.tif", "--sigma", "0.5,1,0.7")
    with tifffile.TiffFile("a.tif") as source, tifffile.TiffFile("out/a.tif") as result:
        assert_blurred(result.asarray(), pixels, (0, 0.5, 0, 1, 0.7))
        assert result.imagej_metadata == source.imagej_metadata
        assert result.pages[0].resolution == (4, 8)


def test_an_ome_file_keeps_each_image_and_its_names(blur):
    first, second = noise((2, 5, 7, 9), np.uint16), noise((6, 8))
    metadata = {"axes": "CZYX", "PhysicalSizeZ": 2.5, "Channel": {"Name": ["DAPI", "GFP"]}}
    with tifffile.TiffWriter("a.ome.tif") as file:
        file.write(first, metadata=metadata)
        file.write(second, metadata={"Name": "label"})
    blur("a.ome.tif")
    with tifffile.TiffFile("out/a.ome.tif") as result:
        assert_blurred(result.asarray(series=0), first, (0, 1, 1, 1))
        assert_blurred(result.asarray(series=1), second, (1, 1))
        for text in ('PhysicalSizeZ="2.5"', 'Name="GFP"', 'Name="label"'):
            assert text in result.ome_metadata


def test_pages_of_different_sizes_keep_their_order(blur):
    pages = [noise((7, 9)), noise((5, 6, 3)), noise((7, 9)) // 2]
    first, *others = map(Image.fromarray, pages)
    first.save("a.tiff", append_images=others, save_all=True)
    blur("a.tiff")
    for index, page in enumerate(pages):
        assert_blurred(tifffile.imread("out/a.tiff", key=index), page, (1, 1, 0)[: page.ndim])


def test_pages_of_different_sizes_are_no_volume(blur):
    first, *others = (Image.fromarray(noise((height, 9))) for height in (7, 7, 8, 7))
    first.save("a.tif", append_images=others, save_all=True)
    assert "its pages differ in size" in blur("a.tif", "--layout", "DHW", status=1).stderr


def test_pages_written_one_by_one_are_a_stack(blur):
    for page in noise((5, 7, 9)):
        tifffile.imwrite("a.tif", page, append=True)
    blur("a.tif", "--layout", "DHW")
    assert_blurred(tifffile.imread("out/a.tif", key=range(5)), noise((5, 7, 9)), (1, 1, 1))


def test_a_smaller_page_is_not_taken_for_a_reduced_copy(blur):
    pages = [noise((side, side)) for side in (256, 128, 64)]
    with tifffile.TiffWriter("a.tif") as file:
        for page in pages:
            file.write(page, metadata=None)
    blur("a.tif")
    for index, page in enumerate(pages):
        assert_blurred(tifffile.imread("out/a.tif", key=index), page, (1, 1))


@pytest.mark.parametrize(
    ("name", "axes", "in_subifds"),
    [("a.ome.tif", "ZYX", True), ("a.tif", "ZYX", True), ("a.tif", "", True), ("a.tif", "", False)],
)
def test_each_level_of_a_pyramid_is_blurred_at_its_scale(blur, name, axes, in_subifds):
    full = noise((5, 32, 48)) if axes else noise((32, 48))
    levels = {1: full, 2: full[..., ::2, ::2], 4: full[..., ::4, ::4]}
    metadata = {"axes": axes} if axes else None
    with tifffile.TiffWriter(name) as file:
        file.write(full, metadata=metadata, subifds=2 * in_subifds, tile=(16, 16))
        for step in (2, 4):
            file.write(levels[step], metadata=metadata, subfiletype=1, tile=(16, 16))
    blur(name, "--sigma", "2")
    with tifffile.TiffFile(f"out/{name}") as result:
        found = [level for series in result.series for level in series.levels]
        for level, (step, pixels) in zip(found, levels.items(), strict=True):
            assert_blurred(level.asarray(), pixels, (2, 2 / step, 2 / step)[-full.ndim :])
            assert level.keyframe.tile == (16, 16)


@pytest.mark.parametrize("name", ["gray", "jet", "hsv", "nipy_spectral", "Paired"])
def test_imagejs_palette_is_kept_and_its_intensities_blurred(blur, name):
    colormap = (colormaps[name](np.linspace(0, 1, 256)).T[:3] * 0xFFFF).astype(np.uint16)
    tifffile.imwrite("a.tif", noise((7, 9)), imagej=True, colormap=colormap)
    blur("a.tif")
    with tifffile.TiffFile("out/a.tif") as result:
        assert_blurred(result.asarray(), noise((7, 9)), (1, 1))
        assert (result.pages[0].colormap == colormap).all()


@pytest.mark.parametrize("colours", [3, 256])
def test_imagejs_indexed_colours_are_not_averaged(blur, colours):
    image = Image.fromarray(noise((70, 90, 3))).quantize(colours)
    colormap = np.zeros((3, 256), np.uint16)
    colormap[:, :colours] = np.reshape(image.getpalette(), (-1, 3)).T * 257
    tifffile.imwrite("a.tif", np.array(image), imagej=True, colormap=colormap)
    assert "its palette is no ramp" in blur("a.tif", status=1).stderr


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_tiffs_alpha_weighs_the_colours(blur, channels_first):
    pixels = noise((7, 9, 4), np.uint16)
    tags = {"photometric": "rgb", "planarconfig": "separate" if channels_first else "contig"}
    tags |= {"metadata": None, "software": "a scanner"}
    axis = 0 if channels_first else -1
    tifffile.imwrite("a.tif", np.moveaxis(pixels, -1, axis), extrasamples=["unassalpha"], **tags)
    blur("a.tif")
    assert_close(np.moveaxis(tifffile.imread("out/a.tif"), axis, -1), exact_blur_with_alpha(pixels))


def test_premultiplied_colours_are_not_weighed_again(blur):
    tifffile.imwrite("a.tif", noise((7, 9, 4)), photometric="rgb", extrasamples=["assocalpha"])
    blur("a.tif")
    with tifffile.TiffFile("out/a.tif") as result:
        assert_blurred(result.asarray(), noise((7, 9, 4)), (1, 1, 0))
        assert result.pages[0].extrasamples == (tifffile.EXTRASAMPLE.ASSOCALPHA,)


def test_a_rotated_tiff_keeps_its_profile_and_resolution(blur):
    pixels = noise((7, 9, 3))
    Image.fromarray(pixels).save("a.tif", tiffinfo={274: 6}, icc_profile=b"profile", dpi=(300, 150))
    blur("a.tif")
    result = Image.open("out/a.tif")
    assert (result.info["icc_profile"], result.info["dpi"]) == (b"profile", (150, 300))
    assert_blurred(result, np.rot90(pixels, -1), (1, 1, 0))


@pytest.mark.parametrize(("mode", "message"), [("LAB", "CIELAB"), ("PA", "palette and alpha")])
def test_a_colour_model_that_cannot_be_averaged_is_named(blur, mode, message):
    Image.fromarray(noise((4, 4, 3))).convert(mode).save("a.tif")
    assert message in blur("a.tif", status=1).stderr


@pytest.mark.parametrize(
    ("shape", "layout", "sigma"),
    [
        ((11,), "HWC", (1,)),
        ((7, 9), "HWC", (1, 1)),
        ((7, 9), "NW", (0, 1)),
        ((7, 9, 3), "HWC", (1, 1, 0)),
        ((5, 7, 9), "DHW", (1, 1, 1)),
        ((2, 3, 7, 9), "NCHW", (0, 0, 1, 1)),
    ],
)
def test_an_arrays_axes_come_from_the_layout(blur, shape, layout, sigma):
    np.save("a.npy", noise(shape, np.float32))
    blur("a.npy", "--layout", layout)
    assert_blurred(np.load("out/a.npy"), noise(shape, np.float32), sigma)


@pytest.mark.parametrize("dtype", [">u2", ">f4", "f2", "f8", "i1", "i4", "u4", "i8"])
def test_an_array_keeps_its_dtype_and_order(blur, dtype):
    array = np.asfortranarray(noise((7, 9), dtype))
    np.save("a.npy", array)
    blur("a.npy")
    assert_blurred(np.load("out/a.npy"), array, (1, 1))
    assert np.isfortran(np.load("out/a.npy"))


def test_the_largest_integer_does_not_wrap_round(blur):
    np.save("a.npy", np.full((4, 5), 2**63 - 1))
    blur("a.npy")
    assert np.load("out/a.npy").min() > 2**62


def test_a_mask_becomes_fractions(blur):
    mask = noise((7, 9)) > 128
    np.save("a.npy", mask)
    blur("a.npy")
    assert_blurred(np.load("out/a.npy"), mask.astype(np.float32), (1, 1))


def test_an_empty_array_stays_so(blur):
    np.save("a.npy", np.zeros((0, 4)))
    blur("a.npy")
    assert np.load("out/a.npy").shape == (0, 4)


@pytest.mark.parametrize(
    ("array", "options", "message"),
    [
        (np.zeros((7, 9, 3)), [], "shape (7, 9, 3) is ambiguous, and needs a --layout"),
        (np.zeros((7, 9, 3)), ["--layout", "NHWC"], "each of its 3 axes"),
        (np.zeros((7, 9)), ["--sigma", "1,2,2"], "--sigma has 3 values"),
        (np.zeros((7, 9), complex), [], "complex128"),
        (np.array(["text"]), [], "not integers or floats"),
        (np.array([{}]), [], "Python objects"),
    ],
)
def test_an_array_that_cannot_be_blurred_is_explained(blur, array, options, message):
    np.save("a.npy", array)
    assert message in blur("a.npy", *options, status=1).stderr
