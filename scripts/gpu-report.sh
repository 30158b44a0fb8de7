#!/bin/sh
# The GPU bundle's run.sh. It runs every part, whatever fails, and leaves one report in report.md.
#
#     run.sh [MEBIBYTES]
set -u
cd "$(dirname "$0")"
[ -f tests ] || gunzip tests.gz
size=${1:-4096}
summary=""

part() {
    title=$1
    shift
    printf '\n## %s\n\n' "$title"
    if "$@" 2>&1; then outcome=passed; else outcome=FAILED; fi
    summary="$summary| $title | $outcome |\n"
}

skip() { summary="$summary| $1 | SKIPPED: $2 |\n"; }

has_a_gpu() { ./parablob devices | tee devices.txt && grep -q '^gpu:0' devices.txt; }

report() {
    part "The GPUs" has_a_gpu
    part "The library's tests" env PARABLOB_TEST_GPU=cuda ./tests ::gpu_ --include-ignored --skip stand_in
    part "The trainer that uses cudarc" ./example
    part "Transfers beside the bare bus" ./benchmark --require-gpu "$size"
    if python3 -c 'import numpy, torch' 2>/dev/null; then
        part "Python's cases" python3 python/accelerator_cases.py --device "${TORCH_DEVICE:-cuda}"
        part "Python beside its peers" python3 python/accelerator.py --device "${TORCH_DEVICE:-cuda}" "$size"
    else
        skip Python "python3 lacks torch or NumPy"
    fi
    # Machines with cards have many cores.
    if [ "$size" -ge 1024 ]; then part "Threads" ./peers threads; else skip Threads "the size asks for a quick run"; fi
    printf "\n## Summary\n\n| Part | Outcome |\n|---|---|\n%b" "$summary"
}

report | tee report.md
grep -q '^## Summary' report.md && ! grep -q '| FAILED |$' report.md
