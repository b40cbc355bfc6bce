"""PNG and JPEG files of every kind."""

import io
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from blur.blur_checks import assert_blurred, assert_close, exact_blur, exact_blur_with_alpha, noise

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def save_deep_png(pixels, **chunks):
    """16 bits a value, with any number of channels, which no one library writes."""
    height, width, channels = pixels.shape
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBxxx", width, height, 16, colour_type)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(rows), "IEND": b""}
    with open("a.png", "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for name, content in chunks.items():
            PngImagePlugin.putchunk(file, name.encode(), content)


def read_deep_png():
    pixels = np.atleast_3d(cv2.imread("out/a.png", cv2.IMREAD_UNCHANGED))
    return pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]] if pixels.shape[-1] > 1 else pixels


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("shape", [(9, 14), (9, 14, 3), (1, 1, 3), (1, 7)])
def test_grey_and_rgb(blur, shape):
    Image.fromarray(noise(shape)).save("a.png")
    blur("a.png")
    assert_blurred(Image.open("out/a.png"), noise(shape), (1, 1, 0)[: len(shape)])


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bits_are_kept_with_the_profile_and_resolution(blur, channels):
    pixels = noise((9, 14, channels), np.uint16)
    per_metre = struct.pack(">IIB", 10_000, 5_000, 1)
    save_deep_png(pixels, iCCP=b"p\0\0" + zlib.compress(PROFILE), pHYs=per_metre)
    blur("a.png")
    assert_blurred(read_deep_png(), pixels, (1, 1, 0))
    info = Image.open("out/a.png").info
    assert (info["icc_profile"], info["dpi"]) == (PROFILE, pytest.approx((254, 127)))


@pytest.mark.parametrize("channels", [2, 4])
def test_16_bits_with_alpha(blur, channels):
    pixels = noise((9, 14, channels), np.uint16)
    save_deep_png(pixels)
    blur("a.png")
    rgba = pixels[..., [0, 0, 0, 1]] if channels == 2 else pixels
    assert_close(read_deep_png(), exact_blur_with_alpha(rgba))


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bits_with_a_clear_colour(blur, channels):
    pixels = np.full((6, 9, channels), 50_000, np.uint16)
    pixels[2, 3] = 300
    save_deep_png(pixels, tRNS=pixels[2, 3].astype(">u2").tobytes())
    blur("a.png")
    result = read_deep_png()
    assert (result[..., :3] == 50_000).all()
    assert_close(result[..., 3], exact_blur((pixels[..., 0] != 300) * 0xFFFF, (1, 1)))


@pytest.mark.parametrize("channels", [2, 4])
def test_alpha_weighs_the_colours(blur, channels):
    Image.fromarray(noise((9, 14, channels))).save("a.png")
    blur("a.png")
    assert_close(Image.open("out/a.png"), exact_blur_with_alpha(noise((9, 14, channels))))


@pytest.mark.parametrize("kind", ["alpha", "palette", "clear colour"])
def test_the_colour_of_clear_pixels_leaves_no_fringe(blur, kind):
    image = Image.new("P", (20, 12))
    image.putpalette([0, 255, 0, 200, 30, 90])
    image.paste(1, (6, 4, 11, 8))
    image.info["transparency"] = 0
    image.convert({"alpha": "RGBA", "palette": "P", "clear colour": "RGB"}[kind]).save("a.png")
    blur("a.png")
    result = np.array(Image.open("out/a.png"))
    assert_close(result[..., 3], exact_blur(np.array(image) * 255.0, (1, 1)))
    assert (result[result[..., 3] > 0, :3] == (200, 30, 90)).all()


@pytest.mark.parametrize(("mode", "shown"), [("1", "L"), ("P", "RGB")])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_bilevel_and_palette_images_gain_shades(blur, name, mode, shown):
    image = Image.fromarray(noise((9, 14, 3))).convert(mode)
    image.save(name)
    blur(name)
    pixels = np.array(image.convert(shown))
    assert_blurred(Image.open(f"out/{name}"), pixels, (1, 1, 0)[: pixels.ndim])


@pytest.mark.parametrize("orientation", range(10))
def test_rotated_images_are_blurred_upright(blur, orientation):
    Image.fromarray(noise((9, 14, 3))).save("a.png", exif=turned(orientation), dpi=(254, 127))
    blur("a.png", "--sigma", "0.5,1")
    result, shown = Image.open("out/a.png"), ImageOps.exif_transpose(Image.open("a.png"))
    assert_blurred(result, np.array(shown), (0.5, 1, 0))
    assert not result.getexif()
    assert result.info["dpi"] == pytest.approx((254, 127) if shown.width == 14 else (127, 254))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_a_rotated_jpeg_keeps_its_colours_profile_and_resolution(blur, mode):
    image = Image.fromarray(noise((16, 24, 3))).convert(mode)
    image.save("a.JPG", exif=turned(6), icc_profile=PROFILE, dpi=(300, 150))
    blur("a.JPG")
    result, shown = Image.open("out/a.JPG"), ImageOps.exif_transpose(Image.open("a.JPG"))
    assert (result.format, result.mode, result.size) == ("JPEG", mode, (16, 24))
    assert (result.info["icc_profile"], result.info["dpi"]) == (PROFILE, (150, 300))
    assert not result.getexif()
    exact = exact_blur(np.atleast_3d(shown), (1, 1, 0))
    assert np.abs(np.atleast_3d(result) - exact).mean() < 3


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("exif", [b"no TIFF header", b"II*\0", b"II*\0\xff\xff\xff\x7f"])
def test_damaged_exif_is_passed_over(blur, name, exif, recwarn):
    Image.fromarray(noise((7, 9))).save(name, exif=b"Exif\0\0" + exif)
    blur(name)
    assert Image.open(f"out/{name}").size == (9, 7)
    assert not [warning for warning in recwarn if "EXIF" in str(warning.message)]


def test_a_profile_of_megabytes_is_kept(blur):
    Image.fromarray(noise((7, 9))).save("a.png", icc_profile=bytes(2_000_000))
    blur("a.png")
    assert Image.open("out/a.png").info["icc_profile"] == bytes(2_000_000)


def test_a_misnamed_file_keeps_its_true_format(blur):
    content = io.BytesIO()
    Image.new("RGB", (8, 8)).save(content, "JPEG")
    Path("a.png").write_bytes(content.getvalue())
    blur("a.png")
    assert Image.open("out/a.png").format == "JPEG"


def test_an_animation_is_not_cut_to_its_first_frame(blur):
    Image.new("L", (4, 4)).save("a.png", save_all=True, append_images=[Image.new("L", (4, 4), 9)])
    assert "animated" in blur("a.png", status=1).stderr
