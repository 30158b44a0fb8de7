"""How each library saves and loads a flat dict of tensors, and what the machine itself can do."""

import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import parablob
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import ztensor
from race import sync

Tensors = dict[str, torch.Tensor]
Save = Callable[[Tensors, Path, bool], Any]

BLOCK = 8 << 20


def _then_sync(save: Callable[[Tensors, Path], Any]) -> Save:
    def saving(tensors: Tensors, path: Path, synced: bool) -> None:
        save(tensors, path)
        if synced:
            sync(path)

    return saving


def _save_ztensor(tensors: Tensors, path: Path) -> None:
    writer = ztensor.Writer(str(path), canonical=False)
    for name, tensor in tensors.items():
        dtype = {torch.bfloat16: "bf16", torch.float32: "f32"}[tensor.dtype]
        writer.add(name, tensor.view(-1).view(torch.uint8).numpy(), list(tensor.shape), dtype)
    writer.finish()


def _load_ztensor(path: Path, like: Tensors) -> Tensors:
    source = ztensor.open(str(path))
    source.verify(deep=True)
    return {name: torch.from_dlpack(tensor).clone() for name, tensor in source.items()}


def _load_safetensors(path: Path, like: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def _load_dcp(path: Path, like: Tensors) -> Tensors:
    tensors = {name: torch.empty_like(tensor) for name, tensor in like.items()}
    dcp.load(tensors, checkpoint_id=path)
    return tensors


SAVERS: dict[str, Save] = {
    "parablob": lambda tensors, path, synced: parablob.save(tensors, path, durable=synced),
    "safetensors": _then_sync(safetensors.torch.save_file),
    "torch": _then_sync(torch.save),
    "DCP": lambda tensors, path, synced: dcp.save(
        tensors, storage_writer=dcp.FileSystemWriter(path, sync_files=synced)
    ),
    "zTensor": _then_sync(_save_ztensor),
}
LOADERS: dict[str, Callable[[Path, Tensors], Tensors]] = {
    "parablob": lambda path, like: parablob.load(path),
    "safetensors": _load_safetensors,
    "torch": lambda path, like: torch.load(path),
    "DCP": _load_dcp,
    "zTensor": _load_ztensor,
}


def zipnn() -> Any:
    # ZipNN decorates two functions that we do not call with this, and torch no longer has it.
    vars(torch.jit).setdefault("script", lambda function: function)
    from zipnn import ZipNN

    return ZipNN(input_format="torch", threads=os.cpu_count())


class Disk:
    """Direct reads and writes in large blocks, four at a time, with no other work."""

    def __init__(self, path: Path, size: int) -> None:
        self._path, self._size = path, size // BLOCK * BLOCK + BLOCK
        self._memory = mmap.mmap(-1, self._size, mmap.MAP_PRIVATE)
        self._memory.madvise(mmap.MADV_HUGEPAGE)
        for _ in range(self._size // BLOCK):
            self._memory.write(os.urandom(BLOCK))
        self._size = size // 4096 * 4096

    def _move(self, descriptor: int, call: Callable[[int, list[memoryview], int], int]) -> None:
        view = memoryview(self._memory)[: self._size]
        with ThreadPoolExecutor(4) as threads:
            moved = threads.map(
                lambda at: call(descriptor, [view[at : at + BLOCK]], at),
                range(0, self._size, BLOCK),
            )
            assert sum(moved) == self._size

    def write(self) -> None:
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(descriptor, 0, self._size)
        self._move(descriptor, os.pwritev)
        os.fsync(descriptor)
        os.close(descriptor)

    def read(self) -> None:
        descriptor = os.open(self._path, os.O_RDONLY | os.O_DIRECT)
        self._move(descriptor, os.preadv)
        os.close(descriptor)
