"""SIGTERM during a save, and the notice for a loop that is written by hand."""

import os
import signal
import subprocess
import sys
import textwrap

import parablob
import pytest


def run(folder, text):
    start = "import os, signal, sys, time, numpy, parablob\nstore = parablob.Store(sys.argv[1])\n"
    start += "large = numpy.arange(20_000_000)\n"
    command = [sys.executable, "-c", start + textwrap.dedent(text), folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    return done.returncode, parablob.Store(folder).steps(), done.stdout


@pytest.mark.parametrize(
    "then", ["", "time.sleep(50)", "while True: store.save_async(2, large, replace=True)"]
)
def test_sigterm_waits_for_the_save_and_then_ends_the_process(then, tmp_path):
    status, steps, _ = run(
        tmp_path, f"store.save_async(1, large); os.kill(os.getpid(), 15)\n{then}"
    )
    assert (status, steps[:1]) == (-signal.SIGTERM, [1])


def test_a_second_signal_or_one_with_no_save_in_flight_acts_at_once(tmp_path):
    twice = "store.save_async(1, large); signal.raise_signal(15); signal.raise_signal(15)"
    twice += "; print('alive', flush=True)"
    assert run(tmp_path / "a", twice)[::2] == (-signal.SIGTERM, "")
    after = "store.save(1, large); signal.raise_signal(15); print('alive', flush=True)"
    assert run(tmp_path / "b", after) == (-signal.SIGTERM, [1], "")


def test_a_forked_child_dies_at_once_and_a_handler_of_the_users_stays(tmp_path):
    text = """
        store.save_async(1, large)
        if not (child := os.fork()):
            signal.raise_signal(15)
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        signal.signal(15, lambda *_: print("heard"))
        store.save(2, large)
        signal.raise_signal(15)
    """
    assert run(tmp_path, text) == (0, [1, 2], "-15\nheard\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_notice_is_heard_only_inside_its_block(number):
    before = signal.getsignal(number)
    with parablob.Preemption() as notice:
        assert not notice.has_come()
        os.kill(os.getpid(), number)
        assert notice.has_come() and notice.has_come()
    assert signal.getsignal(number) is before
    with pytest.raises(parablob.InvalidError):
        notice.has_come()
