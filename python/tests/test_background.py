"""How failures and warnings of background saves are heard. Both savers follow the same rules."""

import multiprocessing
import os
import subprocess
import sys
import time
import warnings

import numpy as np
import parablob
import parablob.dcp
import pytest


@pytest.fixture(params=["store", "dcp"])
def save_async(request):
    if request.param == "store":
        return lambda store, step, **label: store.save_async(step, {"step": step}, **label)
    return lambda store, step, **label: parablob.dcp.async_save(
        {"step": step}, store, step, **label
    )


def finished(handle):
    while not handle.done():
        time.sleep(0.01)
    time.sleep(0.05)
    return handle


def test_a_failure_is_raised_once_by_its_handle_or_else_by_wait(tmp_path, save_async):
    store = parablob.Store(tmp_path)
    store.save(1, 0)
    with pytest.raises(parablob.ExistsError):
        save_async(store, 1).result()
    store.wait()
    held = [save_async(store, 1), save_async(store, 2)]
    with pytest.raises(parablob.ExistsError):
        store.wait()
    assert all(handle.done() for handle in held)
    store.wait()


def test_an_old_failure_is_raised_after_the_next_save_is_made(tmp_path, save_async):
    store = parablob.Store(tmp_path)
    store.save(1, 0)
    finished(save_async(store, 1))
    with pytest.raises(parablob.ExistsError, match="step 2 is being saved"):
        save_async(store, 2)
    finished(save_async(store, 1))
    with pytest.raises(parablob.ExistsError, match="step 3 is saved"):
        store.save(3, 0)
    assert store.steps() == [1, 2, 3]


def test_wait_tells_of_every_failure(tmp_path, save_async):
    store = parablob.Store(tmp_path)
    store.save(1, 0)
    store.save(2, 0)
    held = [save_async(store, 1), save_async(store, 2)]
    with pytest.raises(parablob.ExistsError, match=r"step 1 is there.*step 2 is there"):
        store.wait()
    assert len(held) == 2


def test_warnings_are_given_on_the_callers_thread(tmp_path, save_async):
    store = parablob.Store(tmp_path, keep_best=("misspelt", "min", 1))
    with pytest.warns(UserWarning, match="misspelt"):
        save_async(store, 1, metrics={"loss": 1})
        store.wait()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        store.wait()


def run(code, folder):
    command = [sys.executable, "-c", f"import atexit, numpy, parablob\n{code}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize(
    "last",
    [
        "store.save_async(1, 0)",
        "parablob.Store('.').save_async(1, 0)",
        "parablob.dcp.async_save({'a': 0}, '.', 1)",
    ],
)
def test_a_lost_last_save_fails_the_job_after_its_other_exit_hooks(tmp_path, last):
    done = run(f"store = parablob.Store('.')\nstore.save(1, 0)\nprint('out')\n{last}", tmp_path)
    assert (done.returncode, done.stdout) == (1, "out\n") and "already" in done.stderr


def save_in_a_worker(store, step):
    store.save_async(step, np.ones(1 << 22))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_worker_finishes_its_last_save_or_fails(tmp_path):
    store = parablob.Store(tmp_path)
    for status in (0, 1):
        worker = multiprocessing.get_context("fork").Process(
            target=save_in_a_worker, args=(store, 1)
        )
        worker.start()
        worker.join()
        assert (worker.exitcode, store.steps()) == (status, [1])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_that_is_forked_during_a_save_holds_none_of_its_files(tmp_path):
    def held():
        paths = (os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd"))
        return sum(path.startswith(f"{tmp_path}/") for path in paths)

    def forks_a_child_that_holds_none():
        if not (child := os.fork()):
            os._exit(held())
        was_during_the_save = held() >= 2
        return os.waitpid(child, 0)[1] == 0 and was_during_the_save

    # From the third on, a save holds its own file and the one that it reads back. A fork can miss
    # that time, and one between the opening of a file and the note of it does hold that file.
    store = parablob.Store(tmp_path, keep_last=2, verify_reused=True)
    values = np.arange(1 << 24)
    for step in range(1, 30):
        pending = store.save_async(step, values)
        has_passed = False
        while not (has_passed or pending.done()):
            has_passed = held() >= 2 and forks_a_child_that_holds_none()
        assert pending.result().step == step
        if has_passed:
            return
    pytest.fail("each child that was forked during a save held some of its files")


@pytest.mark.parametrize("call", ["store.resume()", "store.export(1, 'out.pblob')"])
def test_ctrl_c_stops_a_long_read_and_the_store_goes_on(tmp_path, call):
    done = run(
        f"""
import os, signal
store = parablob.Store("run")
store.save(1, [numpy.zeros(1 << 20, "u1") for _ in range(400)])
signal.signal(signal.SIGALRM, signal.default_int_handler)
read = lambda: int(open("/proc/self/io").readline().split()[1])
before = read()
try:
    signal.setitimer(signal.ITIMER_REAL, 0.005)
    {call}
except KeyboardInterrupt:
    print(read() - before < 300 << 20, os.listdir("."), len(store.resume().state))
""",
        tmp_path,
    )
    assert done.stdout == "True ['run'] 400\n", done.stderr
