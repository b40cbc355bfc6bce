import multiprocessing
import os
import signal
from pathlib import Path

import pytest

from convolt.core import tuning_cache
from convolt.core.tuning_cache import Store, Trial

GPU = {"device": "H100", "torch": "2.11.0"}
TRIALS = (Trial("direct", "None", True, 4.5), Trial("banded", "Bands()", False, fault="is off"))
FORK = multiprocessing.get_context("fork")  # the children touch only files


def buckets(folder):
    return set(tuning_cache.read(Store(folder, GPU).path).results)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def test_results_belong_to_one_device_and_set_of_versions(folder):
    Store(folder, GPU).put("a", TRIALS)
    assert Store(folder, GPU).get("a") == TRIALS
    assert Store(folder, GPU | {"torch": "2.12.0"}).get("a") == ()


def test_a_process_sees_what_another_has_stored_since(folder):
    first = Store(folder, GPU)
    first.put("a", TRIALS)
    Store(folder, GPU).put("b", TRIALS)
    assert first.get("b") == TRIALS


def write_many(folder, writer):
    own = Store(folder, GPU)
    for index in range(8):
        own.put(f"{writer} {index}", TRIALS)


def test_many_processes_lose_nothing(folder):
    writers = [FORK.Process(target=write_many, args=(folder, writer)) for writer in range(6)]
    for step in (FORK.Process.start, FORK.Process.join):
        for writer in writers:
            step(writer)
    assert len(buckets(folder)) == 48


def die_while_writing(folder):
    def half(path, text):
        path.write_bytes(text[: len(text) // 2].encode())
        os.kill(os.getpid(), signal.SIGKILL)

    Path.write_text = half
    Store(folder, GPU).put("lost", TRIALS)


def test_a_kill_in_mid_write_leaves_the_results_and_frees_the_lock(folder):
    Store(folder, GPU).put("before", TRIALS)
    writer = FORK.Process(target=die_while_writing, args=(folder,))
    writer.start()
    writer.join()
    assert writer.exitcode == -signal.SIGKILL
    Store(folder, GPU).put("after", TRIALS)
    assert buckets(folder) == {"before", "after"}
    assert not list(folder.glob("*.draft"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: text[:-20],
        lambda text: b"\xff\xfe\xfd" + text,
        lambda text: b"[]",
        lambda text: b"[" * 100_000,
        lambda text: text.replace(b"4.5", b'"fast"'),
        lambda text: text.replace(b'"config"', b'"konfig"'),
    ],
)
def test_a_damaged_file_is_kept_aside(damage, folder):
    Store(folder, GPU).put("a", TRIALS)
    path = Store(folder, GPU).path
    path.write_bytes(damaged := damage(path.read_bytes()))
    again = Store(folder, GPU)
    assert again.get("a") == ()
    with pytest.warns(UserWarning, match="damaged"):
        again.put("b", TRIALS)
    assert buckets(folder) == {"b"}
    assert again.path.with_suffix(".damaged").read_bytes() == damaged


def test_a_file_that_an_editor_saved_opens(folder):
    Store(folder, GPU).put("a", TRIALS)
    again = Store(folder, GPU)
    again.path.write_bytes(b"\xef\xbb\xbf" + again.path.read_bytes().replace(b"\n", b"\r\n"))
    assert again.get("a") == TRIALS


def test_a_folder_that_cannot_be_written_costs_one_warning(folder):
    folder.touch()  # permissions would not stop root
    unwritable = Store(folder / "convolt", GPU)
    with pytest.warns(UserWarning, match="CONVOLT_CACHE_DIR") as caught:
        unwritable.put("a", TRIALS)
        unwritable.put("b", TRIALS)
    assert len(caught) == 1
    assert unwritable.get("a") == TRIALS
