"""Blur a .npy array that is larger than memory, block by block, with Dask's `map_overlap`.

python examples/dask_blur.py volume.npy blurred.npy --sigma 2 --layout DHW
"""

import argparse
import functools
import math
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

import convolt


def blur(array: da.Array, sigma: float, layout: str, padding_mode: str = "reflect") -> da.Array:
    """`convolt.gaussian_blur` of a Dask array, lazily."""
    blur_block = functools.partial(
        convolt.gaussian_blur, sigma=sigma, layout=layout, padding_mode=padding_mode
    )
    # One element shows a bad argument now, and not in the middle of the work.
    sample = blur_block(np.zeros((1,) * array.ndim, array.dtype))
    radius = math.ceil(3 * sigma)
    filtered = [axis for axis, letter in enumerate(layout) if letter in "DHW"]
    # Dask cannot overlap by more than an axis's length, but a block that spans it needs no overlap.
    array = array.rechunk({axis: -1 for axis in filtered if array.shape[axis] <= radius})
    depth = {axis: radius for axis in filtered if array.numblocks[axis] > 1}
    # At the array's ends convolt pads for itself. Only wrapping needs elements of another block.
    boundary = "periodic" if padding_mode == "circular" else "none"
    return array.map_overlap(blur_block, depth=depth, boundary=boundary, meta=sample)


def open_lazily(path: Path, block: int | str) -> da.Array:
    """Tasks get the path, since Dask copies the whole of a memory map that it is handed."""
    whole = np.load(path, mmap_mode="r")
    chunks = da.core.normalize_chunks(block, whole.shape, dtype=whole.dtype)
    meta = np.empty((0,) * whole.ndim, whole.dtype)
    return da.map_blocks(read_block, path, chunks=chunks, dtype=whole.dtype, meta=meta)


def read_block(path: Path, block_info: dict[Any, Any]) -> NDArray[Any]:
    region = tuple(slice(*ends) for ends in block_info[None]["array-location"])
    return np.array(np.load(path, mmap_mode="r")[region])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--sigma", type=float, required=True)
    parser.add_argument("--layout", required=True, help="a letter for each axis: DHW, HWC, ...")
    parser.add_argument("--padding-mode", default="reflect")
    parser.add_argument(
        "--block", type=int, help="elements along each axis; by default Dask chooses"
    )
    given = parser.parse_args(arguments)
    if given.block is not None and given.block < 1:
        parser.error(f"--block {given.block} is too small; pass 1 or more.")
    try:
        if given.target.exists() and given.target.samefile(given.source):
            parser.error("the target is the source, which is read while the result is written.")
        source = open_lazily(given.source, given.block or "auto")
        result = blur(source, given.sigma, given.layout, given.padding_mode)
        target = np.lib.format.open_memmap(given.target, "w+", result.dtype, result.shape)
    except (OSError, TypeError, ValueError) as error:
        parser.error(str(error))
    da.store(result, target, lock=False)
    target.flush()


if __name__ == "__main__":
    main()
