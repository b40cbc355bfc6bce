"""A sweep as a launch: its tiles, its table and its variant of a kernel."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from convolt.core.devices import Device
from convolt.core.geometry import ceil_div, round_up
from convolt.core.views import View
from convolt.device.gpu.indexing import mode_argument
from convolt.filters.gpu import separable, tiles
from convolt.filters.gpu import table as tb
from convolt.filters.gpu.box import filter_by_box
from convolt.filters.gpu.stencil import filter_by_stencil
from convolt.filters.gpu.sweeps import WARP, Sweep, allows_bands
from convolt.filters.gpu.tiles import SPARE_SLOTS, STEP_TAPS, STRIP_BYTES
from convolt.filters.problem import AXES, Batch, FilterProblem, Table
from convolt.runtime.recorder import Recorder

_SECTOR_ELEMENTS = 16  # that make a sector of 16-bit elements
_SET_UP_ROWS, _LIGHT_SET_UP_ROWS = 32, 2  # that take a CTA as long as its set-up
_FEW_WAVES, _MANY_RUNS = 2, 8  # of a column; fewer would fill a wave only roughly
_NARROW_LIMIT = 2**30
_STENCIL_STEPS = 1, 3, 8


class Launch(NamedTuple):
    recorder: Recorder
    ctas: int
    table: Table


def launch_of(
    problem: FilterProblem, sweep: Sweep, sources: Batch, targets: Batch, shifts: Table | None
) -> Launch:
    """Choose the tiles, and fill the table."""
    longest, count, resources = problem.longest, len(sources.shapes), sweep.resources
    down, across, _, deep = (axis - (AXES - len(longest)) for axis in sweep.roles[:4])
    table = np.empty(tb.COMMON_FIELDS.value + tb.ENTRY_FIELDS.value * count, np.int64)
    by_field = table[tb.COMMON_FIELDS.value :].reshape(-1, count)
    geometry = by_field[tb.SOURCE_SIZES.value :].reshape(4, AXES, count)
    tables = (sources.shapes, targets.shapes, sources.strides, targets.strides)
    np.array([given.T for given in tables]).take(sweep.roles, 1, geometry, "clip")
    by_field[tb.SOURCE_START.value] = sources.offsets
    by_field[tb.TARGET_START.value] = targets.offsets
    by_field[tb.SHIFT.value] = 0 if shifts is None else shifts

    largest = (sources if targets.shapes is sources.shapes else targets).largest
    written = [largest[axis] for axis in sweep.roles]
    height, width, depth = written[:3]
    strip = sweep.block or STRIP_BYTES.value // problem.acc_dtype.itemsize
    pixel_pitch, channel_pitch = geometry[2, 1:3, 0].tolist()
    interleaved = channel_pitch < pixel_pitch
    if sweep.way == "tiles":
        halo = longest[across] - 1 if sweep.across else 0
        channels, pixels, slots = _tile(width, depth, halo, strip, sweep.lanes, interleaved)
    else:
        (channels, pixels), slots = _tile_without_stage(width, depth, sweep.lanes, interleaved), 0
    heights, widths, depths, *outer = geometry[1]
    columns = _count(widths, pixels)
    # Each NumPy call counts, so factors that are all ones are left out.
    if depth > channels or max(written[3:]) > 1 or not targets.is_full:
        columns = math.prod(outer, start=columns * _count(depths, channels))

    wave = resources.blocks_per_sm * problem.device.sm_count
    lead = longest[down] if sweep.down else 0
    lead += _SET_UP_ROWS if sweep.down and sweep.way == "tiles" else _LIGHT_SET_UP_ROWS
    run = round_up(_run_rows(height, int(columns @ heights), wave, lead), strip)
    ends = (columns * _count(heights, run)).cumsum(out=by_field[tb.CTAS_END.value])
    _, rows, axes, taps = problem.taps.shape
    table[: tb.COMMON_FIELDS.value] = (
        *(count, channels, pixels, run, interleaved, slots, down, across, deep),
        *(0 if problem.shares_taps else axes, rows * axes, round_up(taps, STEP_TAPS.value)),
        *(problem.terms, 0 if sweep.is_first else sources.buffer_size, targets.buffer_size),
    )

    filters = zip((down, across, deep), (sweep.down, sweep.across, sweep.deep), strict=True)
    variant = _Variant(
        (sources.dtype, targets.dtype, problem.acc_dtype),
        tuple([problem.modes[axis] if is_filtered else None for axis, is_filtered in filters]),
        sweep._replace(roles=(), is_first=True),
        max(sources.largest + written) >= _NARROW_LIMIT,
        _step(longest[down]) if sweep.way == "stencil" and sweep.down else 1,
    )
    return Launch(_recorded(problem.device, variant), int(ends[-1]), table)


def _run_rows(height: int, all_rows: int, wave: int, lead: int) -> int:
    """Long runs share their set-up and their first halo, but leave SMs idle at the end.

    A wave is the CTAs that the GPU holds at once. Where the runs make only one or two, they are cut
    to fill those, since one more would cost much however thin it is.
    """
    share = all_rows // wave
    run = max(math.isqrt(min(2 * lead, share) * share), 1)
    waves = round(share / run)
    if 0 < waves <= _FEW_WAVES and (runs := height * waves * wave // all_rows) >= _MANY_RUNS:
        return ceil_div(height, runs)
    return ceil_div(height, ceil_div(height, run))


def _step(taps: int) -> int:
    return next((step for step in _STENCIL_STEPS if step >= taps), _STENCIL_STEPS[-1])


class _Variant(NamedTuple):
    dtypes: tuple[torch.dtype, ...]  # of the sources, the targets and the accumulator
    modes: tuple[str | None, ...]
    sweep: Sweep
    is_wide: bool
    step: int  # of a stencil


@functools.cache
def _recorded(device: Device, variant: _Variant) -> Recorder:
    """One launch, whose grid and sizes each run brings."""
    (source, target, acc), sweep, lanes = variant.dtypes, variant.sweep, variant.sweep.lanes
    recorder = Recorder(device, ("sources", "targets", "table", "spans", "taps"))
    down, across, deep = (mode and mode_argument(mode).value for mode in variant.modes)
    own: dict[str, Any]
    if sweep.way == "box":
        kernel, own = filter_by_box, {"BLOCK": sweep.block, "IS_STRIDED": sweep.is_strided}
    elif sweep.way == "stencil":
        kernel, own = filter_by_stencil, {"ACROSS": across, "DEEP": deep, "STEP": variant.step}
    else:
        is_one = sweep.combine == separable.ONE.value
        bands = is_one and allows_bands(source, target, sweep.down + sweep.across)
        size = max(tiles.stage_bytes(lanes), tiles.band_bytes(lanes) if bands else 0)
        stand_in = recorder.scratch((size,), torch.uint8) if device.interpreted else None
        kernel, own = separable.filter_tiles, {"ACROSS": across, "COMBINE": sweep.combine}
        own |= {"stand_in": stand_in, "SHARED_BYTES": size, "BANDS": bands}
    recorder.launch(
        kernel,
        0,
        sweep.resources,
        sources=View("sources", source, (), (), aligned=False),
        targets=View("targets", target, (), (), aligned=False),
        table=View("table", torch.int64, (), (), aligned=False),
        spans=View("spans", torch.int32, (), (), aligned=False),
        taps=View("taps", acc, (), ()),
        LANES=lanes,
        DOWN=down,
        WIDE=variant.is_wide,
        **own,
    )
    return recorder


def _count(sizes: Table, length: int) -> Table:
    return (sizes + (length - 1)) // length


@functools.lru_cache(maxsize=4096)
def _tile(
    width: int, depth: int, halo: int, strip: int, lanes: int, interleaved: bool
) -> tuple[int, int, int]:
    """A tile's channels and pixels, and the slots that a channel takes in a row of the stage.

    The fewest tiles win. Interleaved channels stay together until half of a tile is halo.
    """

    def most_pixels(channels: int) -> int:
        share = lanes // channels
        most = min(share - halo, share // strip * strip)
        # Tiles of a plane end where sectors do, or two CTAs would each write half of one.
        return most if interleaved or most >= width else most - most % min(most, _SECTOR_ELEMENTS)

    def count(channels: int) -> int:
        return ceil_div(depth, channels) * ceil_div(width, most_pixels(channels))

    most = min(depth, max(lanes // max(min(2 * halo, width + halo), strip), 1))
    fewest = min(most, _SECTOR_ELEMENTS) if interleaved else 1
    channels = min(range(fewest, most + 1), key=count)
    even = ceil_div(width, ceil_div(width, most_pixels(channels)))
    pixels = min(round_up(even, strip), most_pixels(channels))
    slots = max(pixels + halo, round_up(pixels, strip))
    # Channels that start this many banks apart give each lane of a warp a bank of its own.
    spread = slots + (ceil_div(WARP, channels) - slots) % WARP
    overhang = strip + STEP_TAPS.value  # that a strip reads, and never uses
    has_room = (channels - 1) * spread + slots + overhang <= lanes + SPARE_SLOTS.value
    return channels, pixels, spread if interleaved and has_room else slots


def _tile_without_stage(width: int, depth: int, lanes: int, interleaved: bool) -> tuple[int, int]:
    """A tile's channels and pixels. The inner of the two fills the lanes first."""
    inner = min(depth if interleaved else width, lanes)
    return (inner, lanes // inner) if interleaved else (lanes // inner, inner)
