"""Runs the Rust, Python and shell blocks of the README and the manual, each page in a new folder.
A diff is a change to a Python script, and runs as changed.

Run it with a Python that has parablob and torch. Commands that build or install are CI's own steps.
"""

import json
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
CRATES = ("parablob", "serde")
BLOCK = re.compile(r"^```(\S+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run(*command: str | Path, folder: Path) -> None:
    environment = os.environ | {"PATH": f"{BUILT}:{os.environ['PATH']}"}
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=subprocess.DEVNULL)


def build() -> list[str]:
    """Builds the library, and gives rustc's flags for it and for serde."""
    command = ["cargo", "build", "--workspace", "--all-features", "--message-format=json"]
    lines = subprocess.check_output(command, cwd=PROJECT, text=True).splitlines()
    libraries = {
        message["target"]["name"]: message["filenames"][0]
        for message in map(json.loads, lines)
        if message["reason"] == "compiler-artifact" and message["target"]["kind"] == ["lib"]
    }
    return [f"-L{BUILT}/deps", *(f"--extern={name}={libraries[name]}" for name in CRATES)]


def run_block(language: str, code: str, folder: Path, crates: list[str]) -> None:
    if language == "python":
        run(sys.executable, "-c", code, folder=folder)
    elif language == "diff":
        run_block("python", re.sub(r"^-.*\n|^[+ ]", "", code, flags=re.MULTILINE), folder, crates)
    elif language == "sh":
        run("bash", "-ec", code, folder=folder)
    else:
        (folder / "main.rs").write_text(f"fn main() -> parablob::Result<()> {{ {code} Ok(()) }}")
        run("rustc", "--edition=2024", "-Aunused", *crates, "main.rs", folder=folder)
        if language != "rust,no_run":
            run("./main", folder=folder)


def main() -> None:
    crates = build()
    for page in [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            parablob.save({"model.fc.weight": np.ones((9, 9), "f4")}, folder / "given")
            run("parablob", "convert", "given", "model.safetensors", folder=folder)
            for language, code in BLOCK.findall(page.read_text()):
                if language != "text" and not code.startswith("cargo "):
                    print(f"{page.name}: {code.splitlines()[0]}", flush=True)
                    run_block(language, code, folder, crates)


if __name__ == "__main__":
    main()
