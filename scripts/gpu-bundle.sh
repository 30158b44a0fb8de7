#!/bin/bash
# Builds a folder that runs every GPU test and benchmark on a machine with a driver and no Rust.
#
#     scripts/gpu-bundle.sh [FOLDER]     here; the default is target/gpu-bundle
#     FOLDER/run.sh [MEBIBYTES]          there; it fails if it finds no GPU
set -euo pipefail
cd "$(dirname "$0")/.."
bundle=${1:-target/gpu-bundle}
mkdir -p "$bundle"

take() {
    local name=$1
    shift
    cp "$(cargo "$@" --message-format json | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' | grep "${pattern:-.}" | tail -1)" "$bundle/$name"
}
take parablob build --release --bin parablob
take example build --release --example gpu
pattern=/deps/gpu- take benchmark build --release --bench gpu
pattern=/deps/peers- take peers build --release --bench peers
take tests test --release --lib --no-run
PYO3_BUILD_EXTENSION_MODULE=1 cargo build --release --manifest-path python/Cargo.toml
rm -rf "$bundle/python"
cp -r python/src "$bundle/python"
install --strip target/release/lib_native.so "$bundle/python/parablob/_native.abi3.so"
cp benches/python/accelerator.py "$bundle/python"

cat >"$bundle/run.sh" <<'END'
#!/bin/sh
set -eu
cd "$(dirname "$0")"
./parablob devices | tee /dev/stderr | grep -q '^gpu:0'
PARABLOB_TEST_GPU=cuda ./tests ::gpu_ --include-ignored --skip stand_in
./example
./benchmark --require-gpu "$@"
if python3 -c 'import numpy, torch' 2>/dev/null; then
    python3 python/accelerator.py --device "${TORCH_DEVICE:-cuda}" "$@"
else
    echo "SKIPPED the Python cases: python3 lacks torch or NumPy"
fi
# Machines with cards have many cores. A small size asks for a quick run.
[ "${1:-1024}" -lt 1024 ] || ./peers threads
END
chmod +x "$bundle/run.sh"
size=$(du -sm "$bundle" | cut -f1)
echo "$bundle: $size MiB"
[ "$size" -lt 50 ]
