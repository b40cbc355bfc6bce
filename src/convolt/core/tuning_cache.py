"""The tuning cache: one JSON file for each kind of device and set of library versions."""

import ast
import contextlib
import functools
import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from convolt.core.algorithm import config_name
from convolt.core.devices import Device, library_versions

FORMAT = 2
_LOCK_SECONDS = 10

_FIELD = re.compile(r"(\w+)=(?:<[\w.]+: )?(\d+|True|False|'\w+'|\([\d, ]*\))")
_RENAMED_FIELDS = {
    "annex_pixels": "extra_n",
    "annex_rows": "extra_m",
    "cells": "strip",
    "interleave": "phases",
    "parts": "store_parts",
    "processor_lanes": "lanes_per_sm",
    "resident": "blocks_per_sm",
    "splits": "split_k",
}


@dataclass(frozen=True)
class Trial:
    """What came of one configuration."""

    algorithm: str
    config: str  # its name, which is only ever compared with those that the algorithm offers
    is_default: bool  # whether it was the algorithm's first, which depends on the size
    microseconds: float | None = None
    fault: str | None = None

    def __post_init__(self) -> None:
        is_timed = isinstance(self.microseconds, int | float) and self.fault is None
        has_failed = isinstance(self.fault, str) and self.microseconds is None
        is_named = isinstance(self.algorithm, str) and isinstance(self.config, str)
        if not (is_named and (is_timed or has_failed)):
            raise ValueError(f"{self} is no trial")


Results = dict[str, tuple[Trial, ...]]  # by bucket; the fastest comes first


@dataclass(frozen=True)
class Contents:
    environment: dict[str, Any]
    results: Results


def directory() -> Path:
    if moved := os.environ.get("CONVOLT_CACHE_DIR"):
        return Path(moved).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("convolt")


def files() -> Iterator[Path]:
    return directory().glob("tuning-*.json")


def read(path: Path) -> Contents:
    """Raises `ValueError` if the file is damaged, or of another format."""
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] not in (1, FORMAT):
            raise ValueError(f"it has format {saved['format']!r}, and this convolt reads 1 and 2")
        convert = _from_format_1 if saved["format"] == 1 else dict
        results = {
            bucket: tuple(Trial(**convert(trial)) for trial in trials)
            for bucket, trials in saved["results"].items()
        }
        return Contents(dict(saved["environment"]), results)
    except (KeyError, TypeError, AttributeError, RecursionError, SyntaxError) as error:
        raise ValueError(f"it holds no tuning results ({error!r})") from error


def _from_format_1(trial: dict[str, Any]) -> dict[str, Any]:
    """That format held a config's `repr`, under the field names of release 0.1."""
    text = trial["config"]
    if text.startswith("("):
        return trial | {"config": config_name(piece=tuple(re.findall(r"\d+", text)))}
    band = re.match(r"Bands\(cells=(\d+)", text)
    fields: dict[str, Any] = {
        _RENAMED_FIELDS.get(key, key): ast.literal_eval(value)
        for key, value in _FIELD.findall(text, band.end() if band else 0)
    }
    if "pixels" in fields:
        axes = ("rows", "pixels", "depth") if "depth" in fields else ("rows", "columns", "pixels")
        fields["tile"] = tuple(map(fields.pop, axes))
    prefix = f"{config_name(band=band[1])} " if band else ""
    return trial | {"config": prefix + config_name(**fields)}


class Store:
    """One file's results. A cache that cannot be used costs a warning, never a call."""

    def __init__(self, folder: Path, environment: dict[str, Any]) -> None:
        self._environment = environment
        digest = hashlib.sha256(json.dumps(environment, sort_keys=True).encode()).hexdigest()
        # With the format in its name, a file is never replaced by a release that cannot read it.
        self.path = folder / f"tuning-{FORMAT}-{digest[:16]}.json"
        self._known: Results = {}
        for version in (1, FORMAT):  # the older file is only read, so release 0.1 can still use it
            with contextlib.suppress(OSError, ValueError):
                self._known |= read(folder / f"tuning-{version}-{digest[:16]}.json").results
        self.unsaved: OSError | None = None

    def get(self, bucket: str) -> tuple[Trial, ...]:
        if bucket not in self._known:  # another process may have tuned it since
            try:
                for name, trials in read(self.path).results.items():
                    self._known.setdefault(name, trials)  # a search may be adding to them
            except (OSError, ValueError):
                return ()  # `put` reports it
        return self._known.get(bucket, ())

    def remember(self, bucket: str, trials: tuple[Trial, ...]) -> None:
        """For this process only."""
        self._known[bucket] = trials

    def put(self, bucket: str, trials: tuple[Trial, ...]) -> None:
        from filelock import FileLock

        self.remember(bucket, trials)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
                contents = Contents(self._environment, self._saved() | {bucket: trials})
                # Readers take no lock, and a kill leaves only a draft for the next writer to reuse.
                draft = self.path.with_suffix(".draft")
                draft.write_text(json.dumps({"format": FORMAT} | asdict(contents), indent=1))
                draft.replace(self.path)
        except OSError as error:
            if self.unsaved is None:
                warnings.warn(
                    f"convolt cannot save its tuning results, so they last only for this process: "
                    f"{error}. Set CONVOLT_CACHE_DIR to a folder that it can write.",
                    stacklevel=1,
                )
            self.unsaved = error

    def _saved(self) -> Results:
        try:
            return read(self.path).results
        except FileNotFoundError:
            return {}
        except ValueError as error:
            aside = self.path.replace(self.path.with_suffix(".damaged"))
            warnings.warn(f"convolt moved a damaged tuning cache to {aside}: {error}", stacklevel=1)
            return {}


def store_for(device: Device) -> Store:
    return _store(directory(), device)


@functools.cache
def _store(folder: Path, device: Device) -> Store:
    kind = {"device": device.name, "processors": device.sm_count}
    return Store(folder, kind | library_versions(device.torch_device))
