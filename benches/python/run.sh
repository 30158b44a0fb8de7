#!/bin/bash
# Installs parablob and its peers under target/python, and compares them. See compare.py --help.
set -euo pipefail
project=$(cd "$(dirname "$0")/../.." && pwd)
env=$project/target/python/env
[ -d "$env" ] || python3 -m venv "$env"
DS_ACCELERATOR=cpu "$env/bin/python" -m pip install --quiet -r "$project/benches/python/requirements.txt" "$project/python"
exec "$env/bin/python" "$project/benches/python/compare.py" "$@"
