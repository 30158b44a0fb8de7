"""`threads=` bounds every path, and the bytes do not depend on it."""

import io
import subprocess
import sys
import threading
import time

import numpy as np
import parablob
import pytest
from parablob._values import windows


@pytest.fixture
def state():
    # A view with gaps is read by a Python function, on whichever thread the library gives it to.
    return {"w": np.arange(8 << 20, dtype=np.float32)[::2]}


@pytest.fixture
def seen(monkeypatch):
    threads, gather = set(), windows.gather

    def watched(*arguments):
        threads.add(threading.get_native_id())
        time.sleep(0.005)
        return gather(*arguments)

    monkeypatch.setattr(windows, "gather", watched)
    return threads


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("way", ["a.pblob", "a.safetensors", "a.pt", "save", "save_async"])
def test_a_save_works_on_that_many_threads(tmp_path, state, seen, way, threads):
    if "." in way:
        parablob.save(state, tmp_path / way, threads=threads)
    else:
        with parablob.Store(tmp_path, threads=threads) as store:
            getattr(store, way)(1, state)
    assert min(threads, 2) <= len(seen) <= threads


@pytest.mark.parametrize("threads", [1, 3])
def test_a_load_works_on_that_many_threads(state, threads):
    seen = set()

    class Watched(io.BytesIO):
        def read(self, *arguments):
            seen.add(threading.get_native_id())
            time.sleep(0.002)
            return super().read(*arguments)

        def readinto(self, buffer):
            data = self.read(len(buffer))
            buffer[: len(data)] = data
            return len(data)

    parablob.save(state, file := Watched())
    target = {"w": np.zeros(4 << 20, np.float32)}
    for load in (parablob.load, lambda file, **named: parablob.load_into(file, target, **named)):
        seen.clear()
        file.seek(0)
        load(file, threads=threads)
        assert min(threads, 2) <= len(seen) <= threads


def test_the_command_writes_the_same_bytes_on_any_number(tmp_path, state):
    parablob.save(state, tmp_path / "a.pblob")
    for threads in ("1", "7"):
        arguments = ["convert", "a.pblob", f"{threads}.pblob", "--compress"]
        command = [sys.executable, "-m", "parablob", "--threads", threads, *arguments]
        subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "1.pblob").read_bytes() == (tmp_path / "7.pblob").read_bytes()


def test_a_bad_number_is_refused(tmp_path):
    with pytest.raises(parablob.InvalidError, match="threads"):
        parablob.save({}, tmp_path / "a.pblob", threads=-1)


@pytest.mark.skipif(sys.platform != "linux", reason="it is glibc's environment that moves")
def test_a_background_save_survives_a_growing_environment(tmp_path):
    script = """
import os, sys, numpy, parablob
save = parablob.Store(sys.argv[1]).save_async(1, numpy.arange(8 << 20))
for number in range(200_000):
    if save.done():
        break
    os.putenv(f"A_NEW_VARIABLE_{number}", "")
save.result()
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
