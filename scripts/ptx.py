#!/usr/bin/env python3
"""Compiles the CUDA sources to the committed PTX, or with --check compares them and assembles it.

It needs no GPU and no toolkit: pip install -r scripts/requirements-ptx.txt
A driver refuses PTX that is newer than itself, so the compiler is pinned to CUDA 12.0.
"""

import ctypes
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
SOURCES = [PROJECT / "kernels/kernels.cu", PROJECT / "examples/gpu/train.cu"]
NVIDIA = Path(sysconfig.get_path("platlib")) / "nvidia"
# Rust does not fuse a multiplication and an addition, so the kernels must not.
OPTIONS = ["--gpu-architecture=compute_70", "--fmad=false", f"-I{PROJECT / 'kernels'}"]


def compile_to_ptx(source: Path) -> bytes:
    ctypes.CDLL(str(NVIDIA / "cuda_nvrtc/lib/libnvrtc-builtins.so.12.0"))
    nvrtc = ctypes.CDLL(str(NVIDIA / "cuda_nvrtc/lib/libnvrtc.so.12"))
    program = ctypes.c_void_p()
    name = source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*map(os.fsencode, OPTIONS))
    failed = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options)
    wanted = "nvrtcGetProgramLog" if failed else "nvrtcGetPTX"
    size = ctypes.c_size_t()
    getattr(nvrtc, wanted + "Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, wanted)(program, text)
    if failed:
        sys.exit(text.value.decode())
    return text.value


def main() -> None:
    for source in SOURCES:
        ptx, path = compile_to_ptx(source), source.with_suffix(".ptx")
        if sys.argv[1:] != ["--check"]:
            path.write_bytes(ptx)
        elif path.read_bytes() != ptx:
            sys.exit(f"{path} is out of date; run scripts/ptx.py")
        for card in ("sm_70", "sm_90", "sm_120"):
            ptxas = NVIDIA / "cuda_nvcc/bin/ptxas"
            subprocess.run([ptxas, f"-arch={card}", "-o", os.devnull, path], check=True)
        print(f"{path.relative_to(PROJECT)} is current, and assembles")


if __name__ == "__main__":
    main()
