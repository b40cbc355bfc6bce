"""PNG, JPEG, WebP and BMP files of every kind."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, IptcImagePlugin, MpoImagePlugin, PngImagePlugin

from tools.blur.blur_checks import (
    assert_blurred,
    assert_close,
    exact_blur,
    exact_blur_with_alpha,
    noise,
)

imagecodecs = pytest.importorskip("imagecodecs")

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def save_png(rows, shape, bits, colour_type, **chunks):
    header = struct.pack(">IIBBxxx", shape[1], shape[0], bits, colour_type)
    content = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    with open("a.png", "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for name, data in {"IHDR": header, **chunks, "IDAT": content, "IEND": b""}.items():
            PngImagePlugin.putchunk(file, name.encode(), data)


def save_deep_png(pixels, **chunks):
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[pixels.shape[-1]]
    save_png(pixels.astype(">u2"), pixels.shape, 16, colour_type, **chunks)


def read_deep_png():
    return np.atleast_3d(imagecodecs.png_decode(Path("out/a.png").read_bytes()))


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("shape", [(9, 14), (9, 14, 3), (1, 1, 3), (1, 7)])
def test_grey_and_rgb(blur, shape):
    Image.fromarray(noise(shape)).save("a.png")
    blur("a.png")
    assert_blurred(Image.open("out/a.png"), noise(shape), (1, 1, 0)[: len(shape)])


@pytest.mark.parametrize("name", ["a.webp", "a.bmp"])
@pytest.mark.parametrize("channels", [3, 4])
def test_webp_and_bmp_lose_nothing(blur, name, channels):
    pixels = noise((9, 14, channels))
    encode = imagecodecs.bmp_encode if name == "a.bmp" else imagecodecs.webp_encode
    Path(name).write_bytes(encode(pixels))
    blur(name)
    exact = exact_blur_with_alpha(pixels) if channels == 4 else exact_blur(pixels, (1, 1, 0))
    assert_close(Image.open(f"out/{name}"), exact)
    assert Image.open(f"out/{name}").format == Image.open(name).format


def test_a_bmp_keeps_its_resolution(blur):
    Image.fromarray(noise((9, 14))).save("a.bmp", dpi=(254, 127))
    blur("a.bmp")
    assert_blurred(Image.open("out/a.bmp"), noise((9, 14)), (1, 1))
    assert Image.open("out/a.bmp").info["dpi"] == Image.open("a.bmp").info["dpi"]


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_grey_of_any_depth_with_a_clear_value(blur, bits):
    values = np.zeros((6, 8), np.uint8)
    values[2, 3] = 1
    shade = 255 - 255 // (2**bits - 1) if bits > 1 else 0
    stored = np.where(values, 2**bits - 1, 2**bits - 2).astype(np.uint8)
    rows = [np.packbits(np.unpackbits(row[:, None], 1)[:, -bits:]) for row in stored]
    save_png(rows, stored.shape, bits, 0, tRNS=struct.pack(">H", 2**bits - 1))
    blur("a.png")
    result = np.array(Image.open("out/a.png"))
    assert (result[..., 0] == shade).all()
    assert_close(result[..., 1], exact_blur((1 - values) * 255, (1, 1)))


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_colours_deep_inside_a_clear_area_stay(blur, name):
    pixels = noise((9, 14, 4))
    pixels[:, 3:, 3] = 0
    Image.fromarray(pixels).save(name, lossless=True, exact=True)
    blur(name)
    assert (np.array(Image.open(f"out/{name}"))[:, 6:] == pixels[:, 6:]).all()


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_16_bits_are_kept_with_the_profile_and_resolution(blur, channels):
    pixels = noise((9, 14, channels), np.uint16)
    per_metre = struct.pack(">IIB", 10_000, 5_000, 1)
    save_deep_png(pixels, iCCP=b"p\0\0" + zlib.compress(PROFILE), pHYs=per_metre)
    blur("a.png")
    exact = exact_blur_with_alpha(pixels) if channels == 2 else exact_blur(pixels, (1, 1, 0))
    assert_close(read_deep_png(), exact)
    info = Image.open("out/a.png").info
    assert (info["icc_profile"], info["dpi"]) == (PROFILE, pytest.approx((254, 127)))


@pytest.mark.parametrize("channels", [2, 4])
def test_16_bits_with_alpha(blur, channels):
    pixels = noise((9, 14, channels), np.uint16)
    save_deep_png(pixels)
    blur("a.png")
    assert_close(read_deep_png(), exact_blur_with_alpha(pixels))


@pytest.mark.parametrize("channels", [1, 3])
def test_16_bits_with_a_clear_colour(blur, channels):
    pixels = np.full((6, 9, channels), 50_000, np.uint16)
    pixels[2, 3] = 300
    save_deep_png(pixels, tRNS=pixels[2, 3].astype(">u2").tobytes())
    blur("a.png")
    result = read_deep_png()
    assert (result[..., :-1] == 50_000).all()
    assert_close(result[..., -1], exact_blur((pixels[..., 0] != 300) * 0xFFFF, (1, 1)))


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
@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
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


XMP = b'<x tiff:Orientation="6" dc:title="007"><xmpGImg:image>SHARP</xmpGImg:image></x>'


def camera_exif():
    """With a thumbnail, which Pillow does not write."""
    exif = turned(6)
    exif[ExifTags.Base.Artist] = "007"
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (48.0, 8.0, 1.5)
    exif.get_ifd(ExifTags.IFD.Exif).update(
        {
            ExifTags.Base.FocalLength: 4.5,
            ExifTags.Base.ExifImageWidth: 24,
            ExifTags.Base.ExifImageHeight: 16,
            ExifTags.Base.MakerNote: b"SHARP",
        }
    )
    content = bytearray(exif.tobytes()[6:])
    (count,) = struct.unpack_from(">H", content, 8)
    struct.pack_into(">I", content, 10 + 12 * count, len(content))
    thumbnail = struct.pack(">HHHIIHHIII", 2, 513, 4, 1, len(content) + 30, 514, 4, 1, 5, 0)
    return b"Exif\0\0" + content + thumbnail + b"SHARP"


@pytest.mark.parametrize("name", ["a.jpg", "a.jfif", "a.png", "a.webp"])
def test_exif_and_xmp_are_kept_without_their_thumbnails(blur, name):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    image = Image.fromarray(noise((16, 24, 3)))
    image.save(name, exif=camera_exif(), xmp=XMP, pnginfo=text, icc_profile=PROFILE)
    assert Image.open(name).getexif().get_ifd(ExifTags.IFD.IFD1)
    blur(name)
    result = Image.open(f"out/{name}")
    exif = result.getexif()
    assert ImageOps.exif_transpose(result).size == result.size == (16, 24)
    assert exif[ExifTags.Base.Artist] == "007"
    assert exif.get_ifd(ExifTags.IFD.GPSInfo) == {ExifTags.GPS.GPSLatitude: (48.0, 8.0, 1.5)}
    assert exif.get_ifd(ExifTags.IFD.Exif) == {
        ExifTags.Base.FocalLength: 4.5,
        ExifTags.Base.ExifImageWidth: 16,
        ExifTags.Base.ExifImageHeight: 24,
    }
    assert result.info["xmp"] == b'<x tiff:Orientation="1" dc:title="007"></x>'
    assert result.info["icc_profile"] == PROFILE
    assert b"SHARP" not in Path("out", name).read_bytes()


@pytest.mark.parametrize("exif_name", ["exif", "APP1"])
def test_imagemagicks_raw_profiles_lose_their_thumbnails(blur, exif_name):
    text = PngImagePlugin.PngInfo()
    for name, content in {exif_name: camera_exif(), "xmp": XMP, "8bim": b"SHARP"}.items():
        text.add_text(f"Raw profile type {name}", f"\n{name}\n{len(content):8}\n{content.hex()}\n")
    Image.fromarray(noise((16, 24, 3))).save("a.png", pnginfo=text)
    blur("a.png")
    result, content = Image.open("out/a.png"), Path("out/a.png").read_bytes()
    assert result.getexif()[ExifTags.Base.Artist] == "007"
    assert b'dc:title="007"' in result.info["xmp"]
    assert b"SHARP" not in content
    assert b"SHARP".hex().encode() not in content


def test_a_jpeg_keeps_its_comment_and_captions(blur):
    resources = b"Photoshop 3.0\0" + b"".join(
        b"8BIM" + struct.pack(">HxxI", code, len(content)) + content
        for code, content in {0x404: b"\x1c\x02\x78\0\x03007", 0x40C: b"SHARP!"}.items()
    )
    segment = b"\xff\xed" + struct.pack(">H", len(resources) + 2) + resources
    Image.fromarray(noise((8, 8))).save("a.jpg", comment="größe", extra=segment)
    blur("a.jpg")
    result = Image.open("out/a.jpg")
    assert result.info["comment"].decode() == "größe"
    assert IptcImagePlugin.getiptcinfo(result) == {(2, 120): b"007"}
    assert b"SHARP" not in Path("out/a.jpg").read_bytes()


def test_a_png_keeps_its_text_and_calibration(blur):
    chunks = {"tEXt": b"Title\x00007", "sCAL": b"\x012\x003", "sBIT": b"\x0c", "prVt": b"own"}
    save_deep_png(noise((7, 9, 1), np.uint16), **chunks)
    blur("a.png")
    content = Path("out/a.png").read_bytes()
    assert all(name.encode() + data in content for name, data in chunks.items())


@pytest.mark.parametrize("xmp", [b"", b'<x hdrgm:Version="1.0"/>'], ids=["MPO", "Ultra HDR"])
def test_every_image_of_a_jpeg_is_blurred_at_its_scale(blur, xmp):
    first, second = Image.fromarray(noise((32, 48, 3))), Image.fromarray(noise((16, 24)))
    second.encoderinfo = {"xmp": b"<gain/>", "exif": b"", "icc_profile": None}
    options = {"xmp": xmp, "exif": turned(6), "icc_profile": PROFILE}
    first.save("a.jpg", "MPO", save_all=True, append_images=[second], **options)
    blur("a.jpg", "--sigma", "2")
    source, result = (MpoImagePlugin.MpoImageFile(name) for name in ("a.jpg", "out/a.jpg"))
    for index, sigma in enumerate([2, 1]):
        source.seek(index)
        result.seek(index)
        exact = exact_blur(np.rot90(np.atleast_3d(source), -1), (sigma, sigma, 0))
        assert np.abs(np.atleast_3d(result) - exact).mean() < 2
    assert result.info["xmp"] == b"<gain/>"
    assert Path("out/a.jpg").read_bytes().count(b"ICC_PROFILE") == 1


def test_a_jpegs_large_thumbnail_is_left_out(blur):
    image = Image.fromarray(noise((16, 16)))
    image.save("a.jpg", "MPO", save_all=True, append_images=[image.reduce(2)])
    content = bytearray(Path("a.jpg").read_bytes())
    entries = content.index(struct.pack("<I", 0x030000), content.index(b"MPF"))
    struct.pack_into("<I", content, entries + 16, 0x010001)
    Path("a.jpg").write_bytes(content)
    blur("a.jpg")
    assert Image.open("out/a.jpg").format == "JPEG"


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


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_an_animation_is_not_cut_to_its_first_frame(blur, name):
    Image.new("L", (4, 4)).save(name, save_all=True, append_images=[Image.new("L", (4, 4), 99)])
    assert "it is animated" in blur(name, status=1).stderr
