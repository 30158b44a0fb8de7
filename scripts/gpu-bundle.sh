#!/bin/bash
# Builds a folder that runs every GPU test and benchmark on a machine with a driver and no Rust.
#
#     scripts/gpu-bundle.sh [FOLDER]     here; the default is target/gpu-bundle
#     FOLDER/run.sh [MEBIBYTES]          there; see scripts/gpu-report.sh
set -euo pipefail
cd "$(dirname "$0")/.."
bundle=${1:-target/gpu-bundle}
mkdir -p "$bundle"

# One build gives all the programs. They leave out the code for buckets, which is most of their size.
features=(--release --no-default-features --features cli,cudarc,cudnn,serde)
built() { cargo "$@" "${features[@]}" --message-format json | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'; }
programs=$(built build --bin parablob --example gpu --bench gpu --bench peers)
take() { install --strip "$(grep "$2" <<<"$programs" | tail -1)" "$bundle/$1"; }
take parablob /release/parablob$
take example /examples/gpu$
take benchmark /deps/gpu-
take peers /deps/peers-
install --strip "$(built test --lib --no-run | tail -1)" "$bundle/tests"
# The largest program travels packed, which keeps the bundle under its limit.
gzip --force "$bundle/tests"

PYO3_BUILD_EXTENSION_MODULE=1 cargo build --release --manifest-path python/Cargo.toml
rm -rf "$bundle/python" && mkdir "$bundle/python"
git ls-files -z python/src | xargs -0 tar --create | tar --extract --strip-components 2 --directory "$bundle/python"
install --strip target/release/lib_native.so "$bundle/python/parablob/_native.abi3.so"
cp benches/python/{accelerator,accelerator_cases}.py "$bundle/python"
install scripts/gpu-report.sh "$bundle/run.sh"

size=$(du -sm "$bundle" | cut -f1)
echo "$bundle: $size MiB"
[ "$size" -lt 50 ]
