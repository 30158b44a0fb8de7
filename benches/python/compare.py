"""Runs parablob beside its peers, and prints the tables of docs/benchmarks.md."""

import argparse
import dataclasses
import itertools
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import parablob
import ranks
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from convert import convert
from cores import cores, frozen
from following import following, tools
from gather import gather
from history import history
from peers import LOADERS, SAVERS, Disk, Tensors, zipnn
from race import Entry, evict, heading, measured, note, race, remove, size_of, warm

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
SECTIONS = [
    "files",
    "stock",
    "compressed",
    "background",
    "cores",
    "frozen",
    "ranks",
    "tiny",
    "scaling",
    "convert",
    "history",
    "gather",
    "following",
    "tools",
]


def bytes_in(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def expect(tensors: Tensors, loaded: Tensors) -> None:
    assert len(loaded) == len(tensors)
    assert all(torch.equal(tensor, loaded[name]) for name, tensor in tensors.items())


def saves(tensors: Tensors, folder: Path, synced: bool, names: list[str]) -> list[Entry]:
    return [
        Entry(
            name,
            partial(SAVERS[name], tensors, folder / name, synced),
            partial(remove, folder / name),
        )
        for name in names
    ]


def loads(tensors: Tensors, folder: Path, cold: bool, names: list[str]) -> list[Entry]:
    prepare, check = evict if cold else warm, partial(expect, tensors)
    return [
        Entry(
            name,
            partial(LOADERS[name], folder / name, tensors),
            partial(prepare, folder / name),
            check,
        )
        for name in names
    ]


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("spawn").Pool(1) as process:
        return process.apply(function, arguments)


def _first_load(name: str, folder: Path) -> tuple[float, int]:
    return measured(partial(LOADERS[name], folder / name, {}))[1:]


def loads_with_room(tensors: Tensors, folder: Path) -> list[Entry]:
    """As in a trainer, whose heap keeps what its activations freed."""
    pins: list[torch.Tensor] = []

    def make_room() -> None:
        pins.clear()
        freed = [tensor.clone() for tensor in tensors.values()]
        pins.extend(tensor.clone() for tensor in freed[-8:])

    entries = loads(tensors, folder, False, ["parablob", "safetensors"])
    return [dataclasses.replace(entry, ready=make_room) for entry in entries]


def loads_into_a_model(tensors: Tensors, folder: Path) -> list[Entry]:
    model = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, last = name.split(".")
        module = model
        for part in path:
            if part not in module._modules:
                module.add_module(part, torch.nn.Module())
            module = module.get_submodule(part)
        module.register_buffer(last, torch.zeros_like(tensor))
    return [
        Entry(
            "parablob",
            partial(parablob.load_into, folder / "parablob", model),
            partial(warm, folder / "parablob"),
        ),
        Entry(
            "safetensors",
            lambda: model.load_state_dict(safetensors.torch.load_file(folder / "safetensors")),
            partial(warm, folder / "safetensors"),
        ),
    ]


def files(tensors: Tensors, folder: Path) -> None:
    disk, names = Disk(folder / "disk", bytes_in(tensors)), list(SAVERS)
    direct = Entry("the disk", disk.write, partial(remove, folder / "disk"))
    race("Save, synced", [*saves(tensors, folder, True, names), direct])
    race("Save, not synced", saves(tensors, folder, False, names))
    race("Load, cold", [*loads(tensors, folder, True, names), Entry("the disk", disk.read)])
    race("Load, warm", loads(tensors, folder, False, names))
    race(
        "Load, warm, in a new process",
        [
            Entry(
                name,
                partial(in_a_new_process, _first_load, name, folder),
                partial(warm, folder / name),
                elsewhere=True,
            )
            for name in names[:2]
        ],
    )
    race("Load, warm, with room in the heap", loads_with_room(tensors, folder))
    into_a_model = loads_into_a_model(tensors, folder)
    race("Load into a model", into_a_model)
    cold = [dataclasses.replace(it, before=partial(evict, folder / it.name)) for it in into_a_model]
    race("Load into a model, cold", [*cold, Entry("the disk", disk.read)])
    ours = Entry("parablob", partial(parablob.load, folder / "parablob", mmap=True, verify=False))
    theirs = Entry("safetensors", partial(safetensors.torch.load_file, folder / "safetensors"))
    race("Map, unverified", [ours, theirs])


def stock(tensors: Tensors, folder: Path) -> None:
    """Our stock files against a .pblob file, and against the libraries whose formats they are."""

    def save(label: str, name: str, synced: bool) -> Entry:
        work = partial(parablob.save, tensors, folder / name, durable=synced)
        return Entry(label, work, partial(remove, folder / name))

    def load(label: str, name: str) -> Entry:
        path = folder / name
        check = partial(expect, tensors)
        return Entry(label, partial(parablob.load, path), partial(warm, path), check)

    targets = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}

    def load_into(label: str, name: str) -> Entry:
        path = folder / name
        return Entry(label, partial(parablob.load_into, path, targets), partial(warm, path))

    for title, name, peer in [
        ("Sealed", "a.safetensors", "safetensors"),
        ("A .pt", "a.pt", "torch"),
    ]:
        both = [(title, name), (".pblob", "a.pblob")]
        for how, synced in [("synced", True), ("not synced", False)]:
            ours = [save(*each, synced) for each in both]
            race(f"{title}: save, {how}", ours + saves(tensors, folder, synced, [peer]))
        ours = [load(*each) for each in both]
        race(f"{title}: load, warm", ours + loads(tensors, folder, False, [peer]))
        race(f"{title}: load into tensors", [load_into(*each) for each in both])


def compressed(tensors: Tensors, folder: Path) -> None:
    path, peer, size = folder / "compressed", zipnn(), bytes_in(tensors)
    inputs: list[torch.Tensor] = []

    def clone_inputs() -> None:
        """ZipNN changes what it is given."""
        inputs[:] = [tensor.clone() for tensor in tensors.values()]

    clone_inputs()
    packed = [bytes(peer.compress(tensor)) for tensor in inputs]
    save = partial(parablob.save, tensors, path, compress=True, durable=False)
    ours = Entry("parablob", save, partial(remove, path))
    theirs = Entry(
        "ZipNN, in memory", lambda: [peer.compress(each) for each in inputs], clone_inputs
    )
    race("Compress, not synced", [ours, theirs])
    ours = Entry(
        "parablob", partial(parablob.load, path), partial(warm, path), partial(expect, tensors)
    )
    theirs = Entry(
        "ZipNN, in memory",
        lambda: dict(zip(tensors, map(peer.decompress, packed), strict=True)),
        after=partial(expect, tensors),
    )
    race("Decompress, warm", [ours, theirs])
    sizes = f"{size_of(path) / size:.2%}, and ZipNN {sum(map(len, packed)) / size:.2%}"
    note("Compressed size", sizes)


def _first_save(name: str, folder: Path) -> tuple[float, int]:
    tensors, path = torch.load(folder / "model"), folder / "first"
    warnings.simplefilter("ignore")
    remove(path)
    if name == "parablob":
        start = partial(parablob.Store(path).save_async, 1, tensors)
    else:
        start = partial(dcp.async_save, tensors, checkpoint_id=path)
    save, seconds, peak = measured(start)
    save.result()
    return seconds, peak


def background(tensors: Tensors, folder: Path) -> None:
    torch.save(tensors, folder / "model")
    store, steps = parablob.Store(folder / "store", keep_last=1, reuse=False), itertools.count()
    ours = Entry(
        "parablob", lambda: store.save_async(next(steps), tensors), after=lambda save: save.result()
    )
    path = folder / "background"
    theirs = Entry(
        "DCP",
        partial(dcp.async_save, tensors, checkpoint_id=path),
        partial(remove, path),
        lambda save: save.result(),
    )
    race("Background save: time blocked", [ours, theirs])
    race(
        "The same, for a process's first save",
        [
            Entry(name, partial(in_a_new_process, _first_save, name, folder), elsewhere=True)
            for name in ["parablob", "DCP"]
        ],
    )


def tiny_tensors(count: int) -> Tensors:
    return {f"layers.{number}.weight": torch.randn(16) for number in range(count)}


def tiny(folder: Path) -> None:
    # DCP takes minutes here.
    tensors, names = tiny_tensors(100_000), ["parablob", "safetensors", "torch", "zTensor"]
    heading("100,000 tensors of 64 bytes")
    race("Save, synced", saves(tensors, folder, True, names))
    mapped = Entry(
        "safetensors, mapped", partial(safetensors.torch.load_file, folder / "safetensors")
    )
    race("Load, warm", [*loads(tensors, folder, False, names), mapped])
    ours, theirs = (size_of(folder / name) / 1e6 for name in names[:2])
    note("Size", f"{ours:.1f} MB, and safetensors {theirs:.1f} MB")


def scaling(model: Tensors, folder: Path) -> None:
    tenfold = {
        f"{copy}.{name}": tensor.clone() for copy in range(10) for name, tensor in model.items()
    }
    heading("Ten times the size")
    for title, pair in [
        ("a model", [model, tenfold]),
        ("tiny tensors", [tiny_tensors(100_000), tiny_tensors(1_000_000)]),
    ]:
        cases = list(zip(["once", "ten times"], pair, [folder / "1", folder / "10"], strict=True))
        race(
            f"Save {title}",
            [
                Entry(name, partial(parablob.save, tensors, path), partial(remove, path))
                for name, tensors, path in cases
            ],
        )
        race(
            f"Load {title}",
            [
                Entry(name, partial(parablob.load, path), partial(warm, path))
                for name, _, path in cases
            ],
        )


def read_model(name: str) -> Tensors:
    if not Path(name).exists():
        from huggingface_hub import hf_hub_download

        name = hf_hub_download(name, "model.safetensors")
    return {key: tensor.clone() for key, tensor in safetensors.torch.load_file(name).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", default=MODELS, help="files, or names on the Hugging Face Hub"
    )
    parser.add_argument("--only", nargs="+", default=SECTIONS, choices=SECTIONS)
    parser.add_argument(
        "--dir",
        default=Path(__file__).parent / "../../target",
        help="a folder on the disk to measure",
    )
    parser.add_argument(
        "--series", nargs="+", type=Path, help="safetensors checkpoints of one run, for `history`"
    )
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    sections = [
        each
        for each in (files, stock, compressed, background, cores, frozen, ranks.ranks)
        if each.__name__ in arguments.only
    ]
    for model in arguments.models if sections else ():
        tensors = read_model(model)
        dtype = str(next(iter(tensors.values())).dtype).removeprefix("torch.")
        heading(f"{Path(model).name}: {bytes_in(tensors) / 1e6:.0f} MB of {dtype}")
        for section in sections:
            with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
                section(tensors, Path(folder))
    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        for section in (tiny, convert, gather, following, tools):
            if section.__name__ in arguments.only:
                with tempfile.TemporaryDirectory(dir=folder) as own:
                    section(Path(own))
        if "history" in arguments.only:
            history(arguments.series, Path(folder))
        if "scaling" in arguments.only:
            scaling(read_model(arguments.models[0]), Path(folder))


if __name__ == "__main__":
    main()
