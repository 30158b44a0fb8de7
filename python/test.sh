#!/bin/bash
# Sets up and runs the Python tests. Arguments go to pytest.
# The environment, the wheel and the S3 server go under target/python.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/target/python
mkdir -p "$tools"

[ -d "$tools/env" ] || python3 -m venv "$tools/env"
"$tools/env/bin/python" -m pip install --quiet -r python/requirements-test.txt
rm -rf "$tools/wheel"
"$tools/env/bin/python" -m maturin build --quiet --release -m python/Cargo.toml -o "$tools/wheel"
"$tools/env/bin/python" -m pip install --quiet --force-reinstall --no-deps "$tools"/wheel/*.whl
cargo test --quiet --all-features --test suite --no-run

if [ ! -x "$tools/minio/bin/minio" ] && command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$tools/minio" --channel conda-forge minio-server
fi
if [ -x "$tools/minio/bin/minio" ]; then
    export PARABLOB_MINIO=$tools/minio/bin/minio
fi
cd python
"$tools/env/bin/python" -m pytest "$@"
