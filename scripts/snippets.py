"""Runs the Rust, Python and shell blocks of the README and the manual, each page in a new folder.

Run it with a Python that has parablob and torch. Commands that build or install are CI's own steps.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import parablob

PROJECT = Path(__file__).resolve().parent.parent
BUILT = PROJECT / "target/debug"
BLOCK = re.compile(r"^```(\S+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run(*command: str | Path, folder: Path) -> None:
    environment = os.environ | {"PATH": f"{BUILT}:{os.environ['PATH']}"}
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)


def run_block(language: str, code: str, folder: Path) -> None:
    if language == "python":
        run(sys.executable, "-c", code, folder=folder)
    elif language == "sh":
        run("bash", "-ec", code, folder=folder)
    else:
        (folder / "main.rs").write_text(f"fn main() -> parablob::Result<()> {{ {code} Ok(()) }}")
        crates = [f"--extern=parablob={BUILT}/libparablob.rlib", f"-L{BUILT}/deps"]
        run("rustc", "--edition=2024", "-Aunused", *crates, "main.rs", folder=folder)
        if language != "rust,no_run":
            run("./main", folder=folder)


def main() -> None:
    run("cargo", "build", "--quiet", "--workspace", "--all-features", folder=PROJECT)
    for page in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            parablob.save({"model.fc.weight": np.ones((9, 9), "f4")}, folder / "given")
            run("parablob", "convert", "given", "model.safetensors", folder=folder)
            for language, code in BLOCK.findall(page.read_text()):
                if language != "text" and not code.startswith("cargo "):
                    print(f"{page.name}: {code.splitlines()[0]}", flush=True)
                    run_block(language, code, folder)


if __name__ == "__main__":
    main()
