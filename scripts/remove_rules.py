"""Removes each of the store's rules in turn, in a copy of the source, and requires the model test
to fail. A rule that it does not notice is one that nothing tests.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
COPY = PROJECT / "target/without-a-rule"

# The rule, its file, the code that states it, and what takes that code's place.
RULES = [
    (
        "a missing file stops collection",
        "store/doubt.rs",
        "self.log.directory.modified(name)?.is_none()",
        "false",
    ),
    ("two runs stop collection", "store/doubt.rs", "!view.root.continues(&older)", "false"),
    (
        "a stray stays",
        "store/collect.rs",
        "selection.keeps(&Entry { commit, ..stray.entry.clone() })",
        "false",
    ),
    (
        "another run's stray stays",
        "store/collect.rs",
        "stray.store_id != Some(self.next.store_id)",
        "false",
    ),
    (
        "what a stray leans on stays",
        "store/collect.rs",
        ".flat_map(|step| step.files())",
        ".map(|step| &step.entry.file)",
    ),
    (
        "a copy keeps what its source abandoned",
        "store/collect.rs",
        "files.mark_steps(FileState::Stray, &abandoned_but_whole);",
        "",
    ),
    ("half a copy drops nothing", "store/collect.rs", "if !is_list_sound {", "if false {"),
    (
        "a lock counts only where it was taken",
        "backend/liveness.rs",
        "self.marked(id) == Some(id)",
        "true",
    ),
    (
        "a lock that is always granted proves nothing",
        "backend/liveness.rs",
        "lock(Lock::TryExclusive)?",
        "lock(Lock::TryExclusive).map(|_| false)?",
    ),
    (
        "age goes by the disk's clock too",
        "backend/mod.rs",
        "self.its_time().ok().is_none_or(is_late)",
        "true",
    ),
    ("a commit finds its files", "store/commit.rs", "!self.has_its_files(&draft, &view)?", "false"),
    ("an overtaken run is kept", "store/retention.rs", "in [false, true]", "in [false]"),
    (
        "damaged steps do not count",
        "store/retention.rs",
        "good.retain(|entry| !entry.is_damaged);",
        "",
    ),
    ("a step that is set aside stays", "store/retention.rs", "|| entry.info.set_aside", ""),
    ("a branch sets steps aside", "store/branch.rs", "entry.info.set_aside = true;", ""),
    (
        "the two newest steps share no file",
        "store/leaning.rs",
        "if self.options.makes_deltas() {",
        "if true {",
    ),
    ("a mirror drops only on proof", "store/mirror.rs", "is_proven && !entry.is_held", "true"),
]


def cargo_test(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["cargo", "test", "--lib", "--target-dir", str(PROJECT / "target"), *arguments]
    environment = os.environ | {"PARABLOB_HISTORIES": "2000"}
    return subprocess.run(command, cwd=COPY, env=environment, capture_output=True, text=True)


def main() -> None:
    shutil.rmtree(COPY, ignore_errors=True)
    shutil.copytree(PROJECT, COPY, ignore=shutil.ignore_patterns("target", ".*", "*.so"))
    # Under another version, the copy's build does not take the place of the project's own.
    manifest = (COPY / "Cargo.toml").read_text()
    (COPY / "Cargo.toml").write_text(manifest.replace('\nversion = "', '\nversion = "9', 1))
    unnoticed = []
    for rule, file, code, instead in RULES:
        path = COPY / "src" / file
        source = path.read_text()
        assert source.count(code) == 1, f"{file} no longer states the rule as {code}"
        path.write_text(source.replace(code, instead))
        output = cargo_test("store::tests::model")
        path.write_text(source)
        assert "running 2 tests" in output.stdout, output.stderr
        print(f"{rule}: {'noticed' if output.returncode else 'NOT NOTICED'}", flush=True)
        if not output.returncode:
            unnoticed.append(rule)
    sys.exit(bool(unnoticed))


if __name__ == "__main__":
    main()
