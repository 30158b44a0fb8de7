"""The road to a GPU, with no GPU. The cases need a process that has loaded no real driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


@pytest.mark.skipif(sys.platform != "linux", reason="the stand-in driver is built for Linux")
def test_the_cases_pass_under_the_stand_in_driver(tmp_path):
    subprocess.run(["sh", HERE.parents[1] / "tests/stand_in/build.sh", tmp_path], check=True)
    options = ["-q", "-o", "addopts=", "-p", "no:cacheprovider", "--noconftest"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, HERE / "card/cases.py"],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr
