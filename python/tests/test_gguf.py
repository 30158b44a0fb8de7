"""Files of the gguf package, against its reader and its dequantization."""

import json
import os
import struct
from pathlib import Path

import gguf
import numpy as np
import parablob
import pytest
import safetensors.numpy
import torch
from support import assert_same, cli

pytestmark = pytest.mark.usefixtures("in_a_new_folder")

Type = gguf.GGMLQuantizationType
CAST = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
PLAIN = {
    kind: np.arange(24).reshape(2, 3, 4).astype(kind)
    for kind in ["f2", "f4", "f8", "i1", "i2", "i4", "i8"]
}


def write(tensors, prepare=lambda writer: None, **options):
    writer = gguf.GGUFWriter("model.gguf", "llama", **options)
    prepare(writer)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.copy(), raw_dtype=Type.__members__.get(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def noise(kind, rows=3):
    """Any bytes are valid blocks, and reach codes that no quantizer of the package writes."""
    block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]][1]
    return np.random.default_rng(0).integers(256, size=(2, rows, 5 * block_bytes), dtype=np.uint8)


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_values_and_plain_tensors_are_those_of_the_packages_reader(order):
    def prepare(writer):
        writer.add_custom_alignment(64)
        for kind in [
            "uint8",
            "int8",
            "uint16",
            "int16",
            "uint32",
            "int32",
            "uint64",
            "int64",
            "float32",
            "float64",
        ]:
            getattr(writer, f"add_{kind}")(f"a.{kind}", 0.1 if "float" in kind else 100)
        writer.add_bool("a.bool", True)
        writer.add_array("a.numbers", [-1, 2])
        writer.add_token_list(["é", "", "<s>"])

    write(PLAIN, prepare, endianess=order)
    ours = parablob.load("model.gguf", framework="numpy")
    fields = gguf.GGUFReader("model.gguf").fields
    values = {name: field.contents() for name, field in fields.items() if name[:5] != "GGUF."}
    assert_same(PLAIN | values, ours)


@pytest.mark.filterwarnings("ignore:.*encountered in")
def test_each_type_dequantizes_to_the_packages_bits():
    stored = {kind: noise(kind, rows=130) for kind in CAST}
    write(stored)
    cli("convert", "model.gguf", "kept.pblob")
    for kind, kept in list(parablob.load("kept.pblob", framework="numpy").items())[: len(CAST)]:
        assert kept.tag == f"gguf.{kind}"
        assert_same(stored[kind], kept.value)

    cli("convert", "model.gguf", "f32.safetensors", "--dtype", "f32")
    cli("convert", "kept.pblob", "bf16.pblob", "--dtype", "bf16")
    single = safetensors.numpy.load_file("f32.safetensors")
    half = parablob.load("bf16.pblob", framework="torch")
    for kind in CAST:
        theirs = gguf.quants.dequantize(stored[kind], Type[kind])
        known = ~np.isnan(theirs)
        assert_same(known, ~np.isnan(single[kind]))
        assert_same(theirs[known], single[kind][known])
        assert_same(torch.from_numpy(theirs[known]).bfloat16(), half[kind][known])


def test_other_types_are_listed_and_refused_on_a_cast():
    others = [kind.name for kind, (count, _) in gguf.GGML_QUANT_SIZES.items() if count > 1]
    write({kind: noise(kind) for kind in others if kind not in (*CAST, "Q8_1")})
    blobs = json.loads(cli("inspect", "model.gguf", "--json"))["blobs"]
    assert len(blobs) > 10
    for blob in blobs:
        assert (blob["quantized"], blob["bytes"]) == (blob["name"], noise(blob["name"]).size)
    arguments = ("model.gguf", "a.pblob", "--dtype", "f32", "--include", "IQ4_NL")
    assert "quantized as IQ4_NL" in cli("convert", *arguments, status=2)
    write({kind: noise(kind) for kind in ("IQ4_NL", "Q4_0")})
    cli("convert", "model.gguf", "a.pblob", "--dtype", "f32", "--exclude", "IQ4_NL")
    assert parablob.load("a.pblob", framework="numpy")["Q4_0"].dtype == np.float32


def test_a_split_model_opens_whole_from_any_file_or_its_folder():
    write(PLAIN, split_max_tensors=3, small_first_shard=True)
    files = sorted(os.listdir())
    assert len(files) == 4
    for source in [".", *files]:
        ours = parablob.load(source, framework="numpy")
        assert_same(PLAIN | {"general.architecture": "llama"}, ours)
    os.remove(files[2])
    with pytest.raises(parablob.NotFoundError, match=files[2]):
        parablob.open(files[0])


def test_version_2_is_read_and_a_cut_file_never_is():
    write({"a": np.ones(8, "f4"), "Q4_0": np.zeros((1, 18 * 16), "u1")})
    whole = Path("model.gguf").read_bytes()
    Path("old.gguf").write_bytes(whole[:4] + b"\2" + whole[5:])
    assert parablob.diff("model.gguf", "old.gguf") == []
    for length in range(4, len(whole), 7):
        Path("cut.gguf").write_bytes(whole[:length])
        with pytest.raises(parablob.TruncatedError, match=r"cut\.gguf"):
            parablob.open("cut.gguf")


@pytest.mark.parametrize(
    ("name", "number", "count", "size"), [("Q8_1", 9, 32, 36), ("Q2_0", 42, 64, 18)]
)
def test_types_that_the_package_lacks_or_gets_wrong_have_ggmls_blocks(name, number, count, size):
    tensor = struct.pack("<Q1sIQQIQ", 1, b"w", 2, 2 * count, 3, number, 0)
    header = (b"GGUF" + struct.pack("<IQQ", 3, 1, 0) + tensor).ljust(96, b"\0")
    Path("model.gguf").write_bytes(header + bytes(6 * size))
    [blob] = json.loads(cli("inspect", "model.gguf", "--json"))["blobs"]
    assert (blob["quantized"], blob["shape"]) == (name, [3, 2 * size])
