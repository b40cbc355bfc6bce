"""Many files at once: batches, bad files, and the safety of inputs and outputs."""

import os
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import convolt
from convolt.tools.blur import BlurJob
from tools.blur.blur_checks import assert_blurred, noise

pytest.importorskip("imagecodecs")


def save(name, shape=(7, 9, 3)):
    Path(name).parent.mkdir(exist_ok=True)
    Image.fromarray(noise(shape)).save(name)
    return name


@pytest.fixture
def batches(monkeypatch):
    """The number of samples in each call."""
    sizes, real = [], convolt.gaussian_blur

    def counting(samples, **options):
        sizes.append(len(samples))
        return real(samples, **options)

    monkeypatch.setattr(convolt, "gaussian_blur", counting)
    return sizes


def test_mixed_sizes_and_formats_share_a_batch(blur, batches):
    shapes = {"a.png": (7, 9, 3), "b.png": (12, 5), "c.tif": (3, 20, 3), "d.png": (6, 6, 3)}
    result = blur(*(save(*each) for each in shapes.items()), "./a.png", "-o", "new/folder")
    assert batches == [3, 1]
    assert result.stdout == "Blurred 4 of 4 files into new/folder.\n"
    for name, shape in shapes.items():
        assert_blurred(Image.open(f"new/folder/{name}"), noise(shape), (1, 1, 0)[: len(shape)])


def test_a_batch_is_bounded(blur, batches, monkeypatch):
    monkeypatch.setattr("convolt.tools.blur._BATCH_BYTES", 250)
    blur(*(save(f"{index}.png", (side, 10)) for index, side in enumerate([30, 10, 10, 10, 5, 30])))
    assert batches == [1, 2, 2, 1]


STACK = noise((6, 40, 50))
WRITERS = {
    "a.png": lambda name: save(name, (40, 50, 3)),
    "deep.png": lambda name: Image.fromarray(noise((40, 50), np.uint16)).save(name),
    "a.jpg": lambda name: save(name, (40, 50, 3)),
    "a.webp": lambda name: save(name, (40, 50, 3)),
    "a.bmp": lambda name: save(name, (40, 50, 3)),
    "a.npy": lambda name: np.save(name, STACK[0]),
    "shaped.tif": lambda name: tifffile.imwrite(name, STACK, metadata={"axes": "ZYX"}),
    "imagej.tif": lambda name: tifffile.imwrite(name, STACK, imagej=True),
    "a.ome.tif": lambda name: tifffile.imwrite(name, STACK),
    "pages.tif": lambda name: tifffile.imwrite(name, STACK, metadata=None, compression="zlib"),
}


@pytest.mark.parametrize("share", [0, 0.005, 0.5, 0.8])
@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_named_and_skipped(blur, name, share):
    WRITERS[name](name)
    os.truncate(name, int(os.path.getsize(name) * share))
    assert f"Skipped {name}: " in blur(name, status=1).stderr
    assert not os.listdir("out")


@pytest.mark.parametrize("name", WRITERS)
def test_sigma_0_changes_nothing(blur, name):
    WRITERS[name](name)
    blur(name, "--sigma", "0")
    assert Path("out", name).read_bytes() == Path(name).read_bytes()


def test_the_other_files_are_still_blurred(blur):
    Path("text.png").write_text("no image")
    Path("notes.txt").write_text("no image")
    Path("folder.png").mkdir()
    result = blur("text.png", "absent.png", save("a.png"), "notes.txt", "folder.png", ".", status=1)
    assert [line.split(",")[0] for line in result.stderr.splitlines()] == [
        "Skipped text.png: it is not a PNG",
        "Skipped absent.png: it does not exist.",
        "Skipped notes.txt: its name must end in one of: .png",
        "Skipped folder.png: it is not a regular file.",
        "Skipped .: it is not a regular file.",
    ]
    assert "Blurred 1 of 6" in result.stdout
    assert os.listdir("out") == ["a.png"]


def test_an_oversized_file_is_not_decoded(blur, monkeypatch):
    monkeypatch.delattr(BlurJob, "_read")
    Image.new("RGBA", (400, 300)).save("a.png")
    result = blur("a.png", "--max-mb", "1", status=1)
    assert "a.png: it takes 1.9 MB decoded, above --max-mb 1" in result.stderr


def test_a_fault_in_the_blur_names_its_files(blur, monkeypatch):
    def run_out_of_memory(*arguments, **options):
        raise MemoryError

    monkeypatch.setattr(convolt, "gaussian_blur", run_out_of_memory)
    assert blur(save("a.png"), status=1).stderr == "Skipped a.png: MemoryError\n"


def test_names_stay_text(blur):
    result = blur("[/red] :smile: \x1b[2J.png", save("[bold]größe.png"), "-o", "[b]", status=1)
    assert "Skipped [/red] :smile: \\x1b[2J.png" in result.stderr
    assert "into [b]." in result.stdout
    assert os.listdir("[b]") == ["[bold]größe.png"]


def test_a_terminal_shows_a_progress_bar(blur, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "2/2" in blur(save("a.png"), save("b.png")).stderr


@pytest.mark.parametrize(
    ("make_link", "target", "link"),
    [
        (os.symlink, "in", "out"),
        (os.symlink, "../in/a.png", "out/a.png"),
        (os.symlink, "../in/b.png", "out/a.png"),
        (os.link, "in/a.png", "out/a.png"),
    ],
)
def test_no_input_is_replaced_through_a_link(blur, make_link, target, link):
    before = {name: Path(save(name)).read_bytes() for name in ("in/a.png", "in/b.png")}
    Path(link).parent.mkdir(exist_ok=True)
    make_link(target, link)
    assert "would replace the input in/" in blur(*before, status=2).stderr
    assert {name: Path(name).read_bytes() for name in before} == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "."], "would replace the input a.png"),
        (["-o", "a.png"], "File exists"),
        (["in/a.png"], "a.png and in/a.png would both become out/a.png"),
        (["--sigma", "-1"], "--sigma -1 must be"),
        (["--sigma", "nan"], "--sigma nan must be"),
        (["--sigma", "1e9"], "--sigma 1e9 must be"),
        (["--sigma", "1,,2"], "--sigma 1,,2 must be"),
        (["--sigma", "1,1,1,1"], "1 to 3 numbers"),
        (["--layout", "ZYX"], "--layout ZYX must name"),
        (["--layout", "HHW"], "--layout HHW must name"),
        (["--layout", "HWCA"], "--layout HWCA must name"),
        (["--layout", "NC"], "--layout NC must name"),
        (["--device", "cuda:99"], "--device cuda:99"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_written(blur, arguments, message):
    before = Path(save("a.png")).read_bytes()
    assert message in blur("a.png", *arguments, status=2).stderr
    assert os.listdir() == ["a.png"]
    assert Path("a.png").read_bytes() == before


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        (OSError("No space left"), 1, "a.png: No space left"),
        (KeyboardInterrupt, 130, "after 0 of 1"),
    ],
)
def test_a_write_that_stops_keeps_the_old_output(blur, monkeypatch, fault, status, message):
    def write_half(path, content):
        path.write_text("half")
        raise fault

    old = Path(save("out/a.png")).read_bytes()
    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert message in blur(save("a.png"), status=status).stderr
    assert os.listdir("out") == ["a.png"]
    assert Path("out/a.png").read_bytes() == old
