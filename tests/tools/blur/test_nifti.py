"""NIfTI volumes."""

import gzip
import os
from pathlib import Path

import numpy as np
import pytest

from tools.blur.blur_checks import assert_blurred, assert_close, exact_blur, noise

nibabel = pytest.importorskip("nibabel")


@pytest.mark.parametrize(
    ("name", "image_type", "byteorder"),
    [
        ("a.nii", nibabel.Nifti1Image, "<"),
        ("a.nii.gz", nibabel.Nifti1Image, ">"),
        ("a.NII.GZ", nibabel.Nifti2Image, "<"),
    ],
)
def test_only_the_voxels_change(blur, name, image_type, byteorder):
    stored = noise((5, 7, 9, 2), f"{byteorder}i2")
    image = image_type(stored, None, image_type.header_class(endianness=byteorder), dtype="i2")
    image.set_qform(np.diag([-2, 3, 4, 1]), code=1)
    image.set_sform([[2, 0.1, 0, -90], [0, 3, 0, 12], [0, 0, 4, 7], [0, 0, 0, 1]], code=4)
    image.header.set_slope_inter(0.5, -1024)
    image.header["descrip"] = b"007 \xb5m"
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"notes"))
    image.to_filename(name)
    blur(name, "--sigma", "1,0.5,2")
    source, result = nibabel.load(name), nibabel.load(f"out/{name}")
    assert_blurred(result.dataobj.get_unscaled(), stored, (1, 0.5, 2, 0))
    assert np.abs(result.get_fdata() - exact_blur(source.get_fdata(), (1, 0.5, 2, 0))).max() < 0.3
    unpack = bytes if name == "a.nii" else gzip.decompress
    before, after = (unpack(Path(each).read_bytes()) for each in (name, f"out/{name}"))
    assert after[: -stored.nbytes] == before[: -stored.nbytes]


@pytest.mark.parametrize(
    ("shape", "options", "sigma"),
    [
        ((7, 9), [], (1, 1)),
        ((5, 7, 9), [], (1, 1, 1)),
        ((5, 7, 9), ["--layout", "HWF"], (1, 1, 0)),
        ((5, 7, 9, 1, 3), [], (1, 1, 1, 0, 0)),
    ],
)
def test_the_first_three_axes_are_space(blur, shape, options, sigma):
    nibabel.Nifti1Image(noise(shape, np.float32), np.eye(4)).to_filename("a.nii")
    blur("a.nii", *options)
    assert_blurred(nibabel.load("out/a.nii").dataobj, noise(shape, np.float32), sigma)


def test_rgb_voxels(blur):
    colours = noise((5, 7, 9, 3))
    voxels = colours.view([(name, "u1") for name in "RGB"])[..., 0]
    nibabel.Nifti1Image(voxels, np.eye(4)).to_filename("a.nii")
    blur("a.nii")
    result = np.asarray(nibabel.load("out/a.nii").dataobj)
    assert_close(np.stack([result[name] for name in "RGB"], -1), exact_blur(colours, (1, 1, 1, 0)))


@pytest.mark.parametrize("share", [0, 0.05, 0.8, 0.999])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_a_truncated_volume_is_named_and_skipped(blur, name, share):
    nibabel.Nifti1Image(noise((9, 10, 11), np.int16), np.eye(4)).to_filename(name)
    os.truncate(name, int(os.path.getsize(name) * share))
    assert f"Skipped {name}: " in blur(name, status=1).stderr
    assert not os.listdir("out")


def test_cifti_is_not_taken_for_a_volume(blur):
    axes = nibabel.cifti2.SeriesAxis(0, 1, 4), nibabel.cifti2.ScalarAxis(["a", "b"])
    nibabel.Cifti2Image(noise((4, 2), np.float32), axes).to_filename("a.nii")
    assert "CIFTI" in blur("a.nii", status=1).stderr
