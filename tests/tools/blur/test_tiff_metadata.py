"""What describes a TIFF's pixels comes out as it went in."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from tools.blur.blur_checks import assert_blurred, noise

GEO_TAGS = [
    (33550, "d", 3, (30.0, 30.0, 0.0)),
    (33922, "d", 6, (0, 0, 0, 440720.0, 3751320.0, 0)),
    (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32611)),
    (34737, "s", 0, "UTM 11N| "),
]


def tags_of(name):
    """Of each page, apart from where its pixels lie."""
    with tifffile.TiffFile(name) as file:
        return [
            [
                (tag.code, repr(tag.value))
                for tag in page.aspage().tags
                if tag.code not in (273, 279)
            ]
            for page in file.pages
        ]


@pytest.mark.parametrize("byteorder", "<>")
def test_a_geotiff_keeps_its_tags_and_is_not_turned(blur, byteorder):
    others = [(274, "H", 1, 6), (286, "2I", 1, (3, 2)), (65000, "h", 3, (1, -2, 3))]
    pixels = noise((7, 9), np.float32)
    tifffile.imwrite("a.tif", pixels, byteorder=byteorder, extratags=GEO_TAGS + others)
    blur("a.tif")
    assert tags_of("out/a.tif") == tags_of("a.tif")
    assert_blurred(tifffile.imread("out/a.tif"), pixels, (1, 1))


def test_gdals_scale_is_kept_and_its_statistics_are_not(blur):
    scale = '<Item name="SCALE" sample="0" role="scale">0.01</Item>'
    text = f'<GDALMetadata>{scale}<Item name="STATISTICS_STDDEV">7</Item></GDALMetadata>'
    tifffile.imwrite("a.tif", noise((7, 9)), extratags=[(42112, "s", 0, text)])
    blur("a.tif")
    with tifffile.TiffFile("out/a.tif") as result:
        assert result.gdal_metadata == f"<GDALMetadata>{scale}</GDALMetadata>"


def test_each_page_keeps_its_own_tags(blur):
    with tifffile.TiffWriter("a.tif") as file:
        for index, page in enumerate(noise((3, 7, 9))):
            tags = {"description": f"größe {index}".encode(), "resolution": (index + 1, 5)}
            file.write(page, metadata=None, **tags)
    blur("a.tif", "--layout", "DHW")
    assert tags_of("out/a.tif") == tags_of("a.tif")
    assert_blurred(tifffile.imread("out/a.tif"), noise((3, 7, 9)), (1, 1, 1))


def test_an_arrays_notes_are_kept(blur):
    metadata = {"axes": "ZYX", "name": "007", "spacing": [2.5, 1, 1]}
    tifffile.imwrite("a.tif", noise((5, 7, 9)), description="notes", metadata=metadata)
    blur("a.tif")
    assert tags_of("out/a.tif") == tags_of("a.tif")


def test_a_rotated_array_keeps_its_shape_true(blur):
    pixels = noise((5, 7, 9))
    tifffile.imwrite("a.tif", pixels, metadata={"axes": "TYX"}, extratags=[(274, "H", 1, 6)])
    blur("a.tif")
    assert_blurred(tifffile.imread("out/a.tif"), np.rot90(pixels, -1, (1, 2)), (0, 1, 1))


def test_ome_xml_is_kept_as_it_was(blur):
    metadata = {"axes": "ZYX", "Name": "007", "Description": "1e3 µm", "Channel": {"Name": "true"}}
    tifffile.imwrite("a.ome.tif", noise((5, 7, 9)), metadata=metadata)
    blur("a.ome.tif")
    assert 'Name="007"' in tifffile.tiffcomment("out/a.ome.tif")
    assert tags_of("out/a.ome.tif") == tags_of("a.ome.tif")


def test_ome_xml_follows_a_mask_that_gains_shades(blur):
    mask = noise((5, 7, 9)) > 128
    tifffile.imwrite("a.ome.tif", mask, photometric="minisblack", metadata={"axes": "ZYX"})
    blur("a.ome.tif")
    assert 'Type="uint8"' in tifffile.tiffcomment("out/a.ome.tif")
    assert_blurred(tifffile.imread("out/a.ome.tif"), mask * np.uint8(255), (1, 1, 1))


def save_as_micro_manager(name, pixels):
    """An OME-TIFF with Micro-Manager's header, index, second description and notes on each page."""
    ome = tifffile.OmeXml()
    ome.addimage(pixels.dtype, pixels.shape, (len(pixels), 1, 1, *pixels.shape[1:], 1), axes="ZYX")
    descriptions = [
        ("ImageDescription", "s", 0, text) for text in (ome.tostring(), "ImageJ=1.53\n")
    ]
    summary = json.dumps({"MicroManagerVersion": "2", "Frames": 1, "Slices": len(pixels)}).encode()
    with tifffile.TiffWriter(name, ome=False, shaped=False) as file:
        file.filehandle.write(bytes(32) + summary + bytes(len(summary) % 2))
        for index, plane in enumerate(pixels):
            notes = (51123, "s", 0, json.dumps({"SliceIndex": index}))
            file.write(plane, extratags=[notes] if index else [*descriptions, notes])
    with tifffile.TiffFile(name) as file:
        index_map = [(0, page.index, 0, 0, page.offset) for page in file.pages]
    content = bytearray(Path(name).read_bytes())
    header = 54773648, len(content), 0, 0, 0, 0, 2355492, len(summary)
    struct.pack_into("<8I", content, 8, *header)
    content += struct.pack("<2I", 3453623, len(pixels)) + np.array(index_map, "<u4").tobytes()
    Path(name).write_bytes(content + bytes(1000))


def test_micro_managers_ome_tiff_keeps_its_metadata(blur):
    pixels = noise((5, 7, 9), np.uint16)
    save_as_micro_manager("a.ome.tif", pixels)
    blur("a.ome.tif")
    with tifffile.TiffFile("a.ome.tif") as source, tifffile.TiffFile("out/a.ome.tif") as result:
        assert source.series[0].kind == "mmstack"
        assert result.ome_metadata == source.ome_metadata
        assert result.series[0].axes == "ZYX"
        assert_blurred(result.asarray(), pixels, (1, 1, 1))
    assert tags_of("out/a.ome.tif") == tags_of("a.ome.tif")


@pytest.mark.parametrize("tags", [{}, {"truncate": True}, {"compression": "zlib"}])
def test_imagejs_latin_1_text_and_its_storage_are_kept(blur, tags):
    pixels = noise((5, 7, 9), np.uint16)
    metadata = {"axes": "ZYX", "unit": "um", "Labels": list("01234"), "Ranges": (0.0, 9.0)}
    tifffile.imwrite("a.tif", pixels, byteorder=">", imagej=True, metadata=metadata, **tags)
    Path("a.tif").write_bytes(Path("a.tif").read_bytes().replace(b"unit=um", b"unit=\xb5m"))
    blur("a.tif")
    assert b"unit=\xb5m" in Path("out/a.tif").read_bytes()
    with tifffile.TiffFile("a.tif") as source, tifffile.TiffFile("out/a.tif") as result:
        assert_blurred(result.asarray(), pixels, (1, 1, 1))
        assert result.imagej_metadata == source.imagej_metadata
        # ImageJ reads uncompressed planes in one piece.
        assert (result.series[0].dataoffset is None) == ("compression" in tags)


def test_an_ome_palette_is_kept_and_its_intensities_blurred(blur):
    colormap = np.sort(noise((3, 256), np.uint16))
    tifffile.imwrite("a.ome.tif", noise((7, 9)), colormap=colormap)
    blur("a.ome.tif")
    assert_blurred(tifffile.imread("out/a.ome.tif"), noise((7, 9)), (1, 1))
    assert tags_of("out/a.ome.tif") == tags_of("a.ome.tif")


def test_metamorphs_axes_and_calibration_become_json(blur):
    pixels = noise((5, 7, 9), np.uint16)
    planes = np.array([(5, 2, 2451545, 0, 2451545, 0)] * 5, "<u4")  # 2.5 apart, at one time
    extratags = [(33628, "I", 2, (0, 1)), (33629, "I", planes.size, planes.ravel())]
    tifffile.imwrite("a.tif", pixels, truncate=True, extratags=extratags)
    content = Path("a.tif").read_bytes().replace(b'{"shape"', b'{"other"')
    for code, old, new in [(33628, (4, 2), (4, 1)), (33629, (4, 30), (5, 5))]:
        content = content.replace(*(struct.pack("<HHI", code, *each) for each in (old, new)))
    Path("a.tif").write_bytes(content)
    blur("a.tif")
    with tifffile.TiffFile("out/a.tif") as result:
        assert_blurred(result.asarray(), pixels, (1, 1, 1))
        assert result.series[0].axes == "ZYX"
        assert result.shaped_metadata[0]["stk"]["ZDistance"] == [2.5] * 5


@pytest.mark.parametrize("big", [False, True])
def test_exif_and_gps_are_kept(blur, big):
    exif = {}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (48.0, 8.0, 1.5)}
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.FocalLength: 4.5, ExifTags.Base.MakerNote: b"SHARP"}
    exif[ExifTags.Base.ImageResources] = b"SHARP"
    Image.fromarray(noise((7, 9))).save("a.tif", tiffinfo=exif, big_tiff=big)
    blur("a.tif")
    with tifffile.TiffFile("out/a.tif") as result:
        assert_blurred(result.asarray(), noise((7, 9)), (1, 1))
        assert result.pages[0].tags["GPSTag"].value == {"GPSLatitude": (48, 1, 8, 1, 3, 2)}
        assert result.pages[0].tags["ExifTag"].value == {"FocalLength": 4.5}
    assert b"SHARP" not in Path("out/a.tif").read_bytes()
