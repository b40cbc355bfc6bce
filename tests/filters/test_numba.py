"""The CPU kernels for separable filters, called without the public functions."""

import mmap
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import convolt
from convolt.core import devices
from convolt.core.algorithm import Problem
from convolt.core.devices import Device
from convolt.core.geometry import PADDING_MODES
from convolt.filters.algorithms import Numba
from convolt.filters.problem import DTYPES
from convolt.filters.reference import gaussian_window, rounded, separable_filter
from convolt.runtime.threads import prefer_huge_pages, share
from filters.filter_checks import Pass

numba = pytest.importorskip("numba")

from convolt.filters import cpu  # noqa: E402

NUMBA = Numba()
IDENTITY = torch.ones(1)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def pass_of(sources, targets, layout, windows, modes, before=None):
    """`windows` and `before` have a row for all the samples, or one for each."""
    lengths = torch.tensor([[len(window) for window in row] for row in windows])
    taps = torch.full((*lengths.shape, lengths.max()), torch.nan, dtype=torch.float64)
    for sample, row in enumerate(windows):
        for axis, window in enumerate(row):
            taps[sample, axis, : len(window)] = window
    spans = torch.stack([lengths, lengths // 2 if before is None else torch.tensor(before)], -1)
    places = tuple(map("NFCDHW".index, layout))
    return Pass(sources, targets, places, taps, spans.int(), tuple(modes))


def filtered(source, layout, windows, mode="reflect", dtype=None):
    target = torch.empty_like(source, dtype=dtype)
    pass_of([source], [target], layout, [windows], [mode] * len(windows)).run(NUMBA)
    return target


def assert_matches(result, exact):
    """Within 1e-5 of the range, beside the one rounding."""
    slack = (1e-12 if result.dtype == torch.float64 else 1e-5) * max(exact.abs().max(), 1)
    if result.is_floating_point():
        error = torch.finfo(result.dtype).eps / 2 * exact.abs()
    else:
        limits = torch.iinfo(result.dtype)
        exact, error = exact.clamp(limits.min, limits.max), 0.5
    assert ((result.double() - exact).abs() <= error + slack).all()


def blurred_photo():
    photo = torch.rand(400, 500, 3, generator=torch.Generator().manual_seed(0))
    return filtered(photo, "HWC", [gaussian_window(3)] * 2)


def scattered(shape, order, steps, dtype):
    """A buffer of random elements, and a view of it with this memory order and these steps."""
    stored = [shape[axis] * steps[axis] for axis in order]
    buffer = (torch.rand(1 + torch.Size(stored).numel(), dtype=torch.float64) * 100).to(dtype)
    view = buffer[1:].view(stored).permute([order.index(axis) for axis in range(len(shape))])
    return buffer, view[tuple(slice(None, None, step) for step in steps)]


@pytest.mark.parametrize("seed", range(200))
def test_random_batches_match_the_reference(seed):
    draw = random.Random(seed)
    rank, samples = draw.randint(1, 3), draw.randint(1, 3)
    layout = "FC" + "DHW"[-rank:]
    modes = draw.choices(PADDING_MODES, k=rank)
    most = {1: 700, 2: 50, 3: 14}[rank]
    rows = draw.choice([1, samples])
    windows = [[torch.randn(draw.choice([1, 2, 3, 6, 21])) / 3 for _ in modes] for _ in range(rows)]
    before = [[draw.randint(-2, len(window) + 2) for window in row] for row in windows]

    shapes = []
    for _ in range(samples):
        planes = [draw.randint(1, 2), draw.choice([1, 3, 4, 70])]
        size = [draw.choice([1, 2, *draw.choices(range(1, most), k=4)]) for _ in modes]
        resized = [draw.choice([pixels, draw.randint(1, most)]) for pixels in size]
        shapes.append((planes + size, planes + resized))
    is_list = draw.random() < 0.5
    if not is_list:
        layout, shapes = "N" + layout, [[[samples, *shape] for shape in shapes[0]]]
    order = draw.sample(range(len(layout)), len(layout))
    sides = []
    for side in zip(*shapes, strict=True):
        order = order if draw.random() < 0.7 else draw.sample(order, len(order))
        steps = draw.choices([1, 2], [10, 1], k=len(layout))
        dtype = draw.choice([torch.uint8, torch.float32, torch.float32, torch.float64])
        sides.append(zip(*[scattered(shape, order, steps, dtype) for shape in side], strict=True))
    (_, sources), (buffers, targets) = sides
    untouched = [buffer.clone() for buffer in buffers]

    pass_of(sources, targets, layout, windows, modes, before).run(NUMBA)

    pairs = zip(sources, targets, strict=True) if is_list else zip(*sources, *targets, strict=True)
    for sample, (source, target) in enumerate(pairs):
        row, size = sample % rows, target.shape[-rank:]
        assert_matches(target, separable_filter(source, windows[row], modes, before[row], size))
    for buffer, old, target in zip(buffers, untouched, targets, strict=True):
        old.as_strided(target.shape, target.stride(), target.storage_offset()).copy_(target)
        assert torch.equal(buffer, old)


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((2, 1, 1, 150_001), (0, 1, 2, 3)),
        ((3, 1, 61, 2203), (1, 2, 3, 0)),
        ((1, 1, 4201, 43), (0, 1, 2, 3)),
        ((1, 37, 83, 301), (0, 1, 2, 3)),
    ],
)
def test_tiles_leave_no_seam_and_threads_change_no_bit(shape, order, mode, set_threads):
    _, source = scattered(shape, order, [1] * 4, torch.float32)
    windows = [torch.randn(15) / 4 for size in shape[1:] if size > 1]
    layout = "C" + "DHW"[-len(windows) :]
    source = source.squeeze((1, 2))
    set_threads(1)
    alone = filtered(source, layout, windows, mode)
    set_threads(4)
    assert torch.equal(filtered(source, layout, windows, mode), alone)
    assert_matches(alone, separable_filter(source, windows, [mode] * len(windows)))


def test_a_ragged_batch_may_hold_empty_and_expanded_samples(set_threads):
    set_threads(3)
    sizes = [(0, 5), (700, 300), (1, 1), (9, 0), (20, 900)]
    sources = [torch.rand(height, width, 1).expand(-1, -1, 3) for height, width in sizes]
    targets = [torch.empty(source.shape) for source in sources]
    windows = [[gaussian_window(sigma)] * 2 for sigma in (1, 2, 3, 1, 0)]
    pass_of(sources, targets, "HWC", windows, ["reflect"] * 2).run(NUMBA)
    for source, target, row in zip(sources, targets, windows, strict=True):
        if source.numel():
            exact = separable_filter(source.movedim(2, 0), row, ["reflect"] * 2)
            assert_matches(target.movedim(2, 0), exact)


def edge_values(dtype):
    """Every value of a narrow dtype, and a sample of a wide one's."""
    if dtype.itemsize <= 2:
        return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    return torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32).view(dtype)


@pytest.mark.parametrize("sums", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_value_is_read_exactly(dtype, sums):
    values = edge_values(dtype)
    result = filtered(values, "W", [IDENTITY], dtype=sums)
    torch.testing.assert_close(result, values.to(sums), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sums", [torch.float32, torch.float64])
@pytest.mark.parametrize("dtype", DTYPES)
def test_results_round_to_even_and_saturate(dtype, sums):
    levels = edge_values(dtype).double().unique()
    ties = ((levels[1:] + levels[:-1]) / 2).float()
    neighbours = [ties.nextafter(ties * scale) for scale in (0, 2)]
    extremes = torch.tensor([torch.nan, torch.inf, -torch.inf, 65519, 65520, 3.4e38, 2**31, -0.5])
    values = torch.cat([ties, *neighbours, edge_values(torch.float32), extremes]).to(sums)
    result = filtered(values, "W", [IDENTITY], dtype=dtype)
    expected = rounded(values.double(), dtype)
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_float64_sums_are_not_rounded_through_float32(dtype):
    step = torch.finfo(dtype).eps
    just_past_a_tie = torch.tensor([1 + step / 2 + 1e-12], dtype=torch.float64)
    assert filtered(just_past_a_tie, "W", [IDENTITY], dtype=dtype).item() == 1 + step


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nonfinite_element_reaches_only_its_footprint(value):
    volume = torch.rand(13, 14, 90, 3)
    volume[6, 5, 40, 1] = value
    result = filtered(volume, "DHWC", [torch.ones(3), torch.ones(2), torch.ones(5)])
    footprint = torch.zeros_like(volume, dtype=torch.bool)
    footprint[5:8, 5:7, 38:43, 1] = True
    assert torch.equal(result.isnan() if value != value else result.isinf(), footprint)
    assert result[~footprint].isfinite().all()


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_a_window_may_be_far_longer_than_the_image(mode):
    image, windows = torch.rand(30, 41), [gaussian_window(250)] * 2
    assert_matches(
        filtered(image, "HW", windows, mode), separable_filter(image, windows, [mode] * 2)
    )


@pytest.mark.parametrize(
    ("shape", "sigma", "fraction"), [((16860, 10750), 21.5, 0.01), ((500, 600), 250, 1)]
)
def test_scratch_is_smaller_than_the_image(shape, sigma, fraction, set_threads):
    set_threads(2)
    image = torch.empty(shape, device="meta")
    blur = pass_of([image], [image], "HW", [[gaussian_window(sigma)] * 2], ["reflect"] * 2)
    assert 0 < blur.program(NUMBA).workspace_bytes <= fraction * image.nbytes


@pytest.mark.parametrize("length", [3, 96, 97, 3001, 100_003])
def test_a_constant_image_stays_constant_under_any_box(length):
    levels = torch.arange(65535, 0, -1009).to(torch.uint16)
    images = levels.view(-1, 1, 1).expand(-1, 5, 70).contiguous()
    box = torch.full((length,), 1 / length)
    assert torch.equal(filtered(images, "CHW", [box, box]), images)


def test_offsets_may_pass_32_bits():
    """Only the pages that are touched take memory."""
    memory = torch.frombuffer(mmap.mmap(-1, 2**32 + 400), dtype=torch.uint8)
    source, target = (memory.as_strided((3, 100), (2**31, 1), start) for start in (0, 200))
    source.copy_(torch.randint(256, source.shape))
    windows, modes = [gaussian_window(1)] * 2, ["circular"] * 2
    pass_of([source], [target], "HW", [windows], modes).run(NUMBA)
    assert_matches(target, separable_filter(source, windows, modes))


def test_threads_follow_torch_and_the_size_of_the_call(monkeypatch, set_threads):
    asked = []
    monkeypatch.setattr(cpu, "launch", lambda _, threads, *__, **___: asked.append(threads))
    for threads in (1, 3):
        set_threads(threads)
        blurred_photo()
    filtered(torch.rand(32, 32), "HW", [gaussian_window(1)] * 2)
    assert asked == [1, 3, 1]


def test_a_helper_thread_runs_and_its_error_reaches_the_caller():
    caller, meeting = threading.current_thread(), threading.Barrier(2, timeout=60)

    def work():
        meeting.wait()
        if threading.current_thread() is not caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        share(work, 2)


def test_several_threads_may_call_at_once(set_threads):
    set_threads(2)
    expected = blurred_photo()
    with ThreadPoolExecutor(4) as callers:
        results = [callers.submit(blurred_photo) for _ in range(16)]
    assert all(torch.equal(result.result(), expected) for result in results)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_loader_workers_get_threads_of_their_own(set_threads):
    def load(_):
        torch.set_num_threads(2)  # a loader leaves its workers one
        share(threading.Barrier(2, timeout=60).wait, 2)
        return blurred_photo()

    set_threads(2)
    expected = load(None)
    loader = torch.utils.data.DataLoader(
        range(4), collate_fn=load, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    assert [torch.equal(photo, expected) for photo in loader] == [True] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_bare_fork_may_be_the_first_to_share_work():
    script = """
import os, signal, threading, torch, convolt
torch.set_num_threads(2)
torch.ones(2**20).sum()  # starts the threads that the child lacks
if os.fork():
    raise SystemExit(bool(os.wait()[1]))
signal.alarm(60)
from convolt.runtime.threads import share
share(threading.Barrier(2).wait, 2)
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_new_sizes_windows_and_layouts_compile_nothing():
    blurred_photo()
    with numba.core.event.install_recorder("numba:compile") as compiles:
        filtered(torch.rand(2, 5, 6, 7), "CDHW", [gaussian_window(0.7)] * 3, "zeros")
        filtered(torch.rand(90)[::2], "W", [torch.rand(4)], "circular")
    assert not compiles.buffer


def test_a_new_process_imports_numba_late_and_compiles_nothing():
    blurred_photo()
    script = f"""
import runpy, sys
sys.path[:] = {sys.path!r}
import convolt
assert "numba" not in sys.modules
tests = runpy.run_path({__file__!r})
with tests["numba"].core.event.install_recorder("numba:run_pass") as passes:
    tests["blurred_photo"]()
assert not passes.buffer
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux")
@pytest.mark.parametrize(("written_bytes", "is_advised"), [(8 << 20, True), (4 << 20, False)])
def test_huge_pages_are_asked_for_only_where_most_is_written(written_bytes, is_advised):
    tensor = torch.frombuffer(mmap.mmap(-1, 8 << 20), dtype=torch.uint8)
    prefer_huge_pages(tensor, written_bytes)
    mapping = Path("/proc/self/smaps").read_text().partition(f"\n{tensor.data_ptr():x}-")[2]
    flags = mapping.partition("VmFlags:")[2].splitlines()[0].split()
    assert ("hg" in flags) == is_advised


def test_refusals_give_the_way_out(monkeypatch):
    host, gpu = (Device(torch.device(kind), kind) for kind in ("cpu", "cuda"))
    assert NUMBA.why_not(Problem(device=host)) is None
    assert "cuda" in NUMBA.why_not(Problem(device=gpu))
    monkeypatch.setattr(devices, "has_numba", lambda: False)
    assert "convolt[cpu]" in NUMBA.why_not(Problem(device=host))


def test_a_list_of_the_same_sizes_is_not_tiled_again(monkeypatch):
    samples = [torch.rand(20 + index, 30) for index in range(3)]
    first = convolt.gaussian_blur(samples, sigma=1.0)
    monkeypatch.setattr(cpu, "Tiling", None)
    again = convolt.gaussian_blur([each.clone() for each in samples], sigma=1.0)
    assert all(map(torch.equal, first, again))
