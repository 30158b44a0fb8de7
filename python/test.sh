#!/bin/bash
# Sets up and runs the Python tests, on a debug build. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
python_environment
s3_server
build_all
cd python
export JAX_PLATFORMS=cpu HF_HUB_OFFLINE=1
python -m pytest "$@"
