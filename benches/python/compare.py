"""Runs parablob beside its peers, and prints the tables of docs/benchmarks.md."""

import argparse
import itertools
import shutil
import tempfile
import warnings
from functools import partial
from pathlib import Path

import parablob
import ranks
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from convert import convert
from peers import LOADERS, SAVERS, Disk, Tensors, zipnn
from race import Entry, evict, heading, race, size_of, warm

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
SECTIONS = ["files", "compressed", "background", "ranks", "tiny", "scaling", "convert"]


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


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


def files(tensors: Tensors, folder: Path) -> None:
    disk, names = Disk(folder / "disk", bytes_in(tensors)), list(SAVERS)
    direct = Entry("the disk", disk.write, partial(remove, folder / "disk"))
    race("Save, synced", [*saves(tensors, folder, True, names), direct])
    race("Save, not synced", saves(tensors, folder, False, names))
    race("Load, cold", [*loads(tensors, folder, True, names), Entry("the disk", disk.read)])
    copies = [(torch.empty_like(tensor), tensor) for tensor in tensors.values()]
    copy = Entry("a plain copy", lambda: [to.copy_(tensor) for to, tensor in copies])
    race("Load, warm", [*loads(tensors, folder, False, names), copy])
    ours = Entry("parablob", partial(parablob.load, folder / "parablob", mmap=True, verify=False))
    theirs = Entry("safetensors", partial(safetensors.torch.load_file, folder / "safetensors"))
    race("Map, unverified", [ours, theirs])


def compressed(tensors: Tensors, folder: Path) -> None:
    path, peer, size = folder / "compressed", zipnn(), bytes_in(tensors)
    inputs: list[torch.Tensor] = []

    def clone_inputs() -> None:
        """ZipNN changes what it is given."""
        inputs[:] = [tensor.clone() for tensor in tensors.values()]

    clone_inputs()
    packed = [bytes(peer.compress(tensor)) for tensor in inputs]
    ours = Entry("parablob", partial(parablob.save, tensors, path, True), partial(remove, path))
    theirs = Entry(
        "ZipNN, in memory", lambda: [peer.compress(each) for each in inputs], clone_inputs
    )
    race("Compress, synced", [ours, theirs])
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
    print(f"| Compressed size | {sizes} | | | |")


def background(tensors: Tensors, folder: Path) -> None:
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
    print(f"| Size | {ours:.1f} MB, and safetensors {theirs:.1f} MB | | | |")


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
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    sections = [
        each
        for each in (files, compressed, background, ranks.ranks)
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
        if "tiny" in arguments.only:
            tiny(Path(folder))
        if "convert" in arguments.only:
            convert(Path(folder))
        if "scaling" in arguments.only:
            scaling(read_model(arguments.models[0]), Path(folder))


if __name__ == "__main__":
    main()
