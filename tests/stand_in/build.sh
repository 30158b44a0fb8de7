#!/bin/sh
# Builds the stand-in driver into the folder $1, for LD_LIBRARY_PATH.
set -eu
project=$(dirname "$0")/../..
mkdir -p "$1"
"${CC:-cc}" -shared -fPIC -O2 -ffp-contract=off -fno-strict-aliasing -Wl,-soname,libcuda.so.1 \
    -I"$project/kernels" -I"$project/examples/gpu" "$project/tests/stand_in/driver.c" -o "$1/libcuda.so.1" -lm -lpthread
for name in libcuda.so libcudnn.so libcudnn.so.9; do ln -sf libcuda.so.1 "$1/$name"; done
