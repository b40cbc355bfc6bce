"""`examples/dask_blur.py` gives what one call on the whole array does."""

import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import convolt
from convolt.core.geometry import PADDING_MODES
from convolt.filters import select

dask = pytest.importorskip("dask")


@pytest.fixture
def run_example(tmp_path, monkeypatch, fresh_plans):
    """Blurs the file that `saved` wrote, with the given options."""
    # Numba would compile for seconds a dtype and padding mode.
    monkeypatch.setattr(select, "ALGORITHMS", select.ALGORITHMS[-1:])  # torch's
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/dask_blur.py"))["main"]

    def run(options, target="target.npy"):
        main([str(tmp_path / "source.npy"), str(tmp_path / target), *options.split()])
        return np.load(tmp_path / target, mmap_mode="r")

    return run


def saved(directory, shape, dtype=np.float32):
    array = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)
    np.save(directory / "source.npy", array)
    return array


@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize(
    ("shape", "layout", "block"),
    [((17, 9, 2), "DHW", 8), ((7, 3, 3), "HWC", 2)],  # some blocks are thinner than the overlap
)
def test_blocks_join_without_seams(run_example, tmp_path, mode, shape, layout, block):
    array = saved(tmp_path, shape)
    result = run_example(f"--sigma 1 --layout {layout} --padding-mode {mode} --block {block}")
    expected = convolt.gaussian_blur(array, sigma=1, layout=layout, padding_mode=mode)
    np.testing.assert_allclose(result, expected, rtol=1e-5, strict=True)


def test_the_array_is_never_in_memory_whole(run_example, tmp_path):
    array = saved(tmp_path, (20_000, 500))
    tracemalloc.start()
    try:
        with dask.config.set(scheduler="synchronous"):
            result = run_example("--sigma 0.3 --layout HW --block 500")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < array.nbytes / 2
    np.testing.assert_allclose(result[:990], convolt.gaussian_blur(array[:999], sigma=0.3)[:990])


@pytest.mark.parametrize(
    ("options", "target", "message"),
    [
        ("--sigma 1 --layout HW", "source.npy", "the target is the source"),
        ("--sigma 1 --layout DHW", "target.npy", "one letter for each axis"),
        ("--sigma -1 --layout HW", "target.npy", "sigma holds -1"),
    ],
)
def test_a_bad_argument_writes_nothing(run_example, tmp_path, capsys, options, target, message):
    array = saved(tmp_path, (5, 5))
    with pytest.raises(SystemExit):
        run_example(options, target)
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["source.npy"]
    np.testing.assert_array_equal(np.load(tmp_path / "source.npy"), array)
