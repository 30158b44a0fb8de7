#!/bin/bash
# Builds the sdist and the Linux wheels into target/dist. Zig links them against glibc 2.17.
#
#     scripts/wheels.sh [x86_64] [aarch64]
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh
environment packaging maturin ziglang
oldest_rust

export PATH=$PWD/target/packaging/bin:$PATH
rm -rf target/dist
maturin sdist --manifest-path python/Cargo.toml --out target/dist
for processor in ${*:-x86_64 aarch64}; do
    maturin build --release --locked --zig --compatibility manylinux2014 --manifest-path python/Cargo.toml \
        --target "$processor-unknown-linux-gnu" --target-dir target/wheels --out target/dist
done
