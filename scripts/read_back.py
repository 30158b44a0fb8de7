"""Has NumPy, safetensors, MXNet and Google's protobuf read what the command line writes.

pip install -r scripts/requirements-read-back.txt
python scripts/read_back.py target/debug/parablob
"""

import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import mxnet
import numpy as np
import safetensors.numpy
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_tools import protoc

PROJECT = Path(__file__).resolve().parent.parent
PROGRAM = Path(sys.argv[1]).resolve()
Arrays = dict[str, np.ndarray]

# The field numbers of SINGA and Caffe, stated apart from the code under test.
THEIR_SCHEMA = """
syntax = "proto2";
message SingaBlob { repeated int32 shape = 1; repeated float data = 2 [packed = true]; }
message SingaBlobs {
  repeated int32 id = 2; repeated int32 version = 3;
  repeated string name = 4; repeated SingaBlob blob = 5;
}
message CaffeShape { repeated int64 dim = 1 [packed = true]; }
message CaffeBlob { optional CaffeShape shape = 7; repeated float data = 5 [packed = true]; }
message CaffeLayer {
  optional string name = 1; optional string type = 2; repeated CaffeBlob blobs = 7;
}
message CaffeNet { optional string name = 1; repeated CaffeLayer layer = 100; }
"""


def convert(arrays: Arrays, path: Path, *flags: Any) -> Path:
    source = path.with_name("source.safetensors")
    safetensors.numpy.save_file(arrays, source)
    subprocess.run([PROGRAM, "convert", source, path, *flags], check=True)
    return path


def expect(reader: str, found: Arrays, arrays: Arrays) -> None:
    def described(arrays: Arrays) -> dict[str, Any]:
        return {name: (each.dtype, each.shape, each.tobytes()) for name, each in arrays.items()}

    assert described(found) == described(arrays), reader
    print(f"{reader}: the same {len(arrays)} arrays")


def expect_known_fields(message: Message) -> None:
    assert len(UnknownFieldSet(message)) == 0, message.DESCRIPTOR.name
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                expect_known_fields(child)


def parse(kind: type[Message], data: bytes) -> Any:
    message = kind.FromString(data)
    expect_known_fields(message)
    return message


def flat_formats(folder: Path) -> None:
    noise = np.random.default_rng(0).uniform(0, 100, (300, 1000))
    common = {name: noise.astype(name) for name in ["f2", "f4", "f8", "i1", "u1", "i4", "i8"]}
    others = {name: noise.astype(name) for name in ["bool", "i2", "u2", "u4", "u8", "c8"]}
    arrays = common | others | {"scalar": np.array(2.5), "é/empty": np.zeros((0, 3), "f4")}
    found = safetensors.numpy.load_file(convert(arrays, folder / "a.safetensors"))
    expect("safetensors", found, arrays)
    convert(arrays, folder / "model.safetensors", "--shard-size", "3MB")
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    found = {
        name: safetensors.numpy.load_file(folder / shard)[name] for name, shard in index.items()
    }
    expect(f"safetensors, {len(set(index.values()))} shards", found, arrays)
    for flags in ([], ["--compress"]):
        expect(
            f"NumPy, .npz {flags}", dict(np.load(convert(arrays, folder / "a.npz", *flags))), arrays
        )
    found = {
        name: np.load(convert({name: each}, folder / "a.npy")) for name, each in arrays.items()
    }
    expect("NumPy, .npy", found, arrays)
    loaded = mxnet.nd.load(str(convert(common, folder / "a.params")))
    expect("MXNet", {name: each.asnumpy() for name, each in loaded.items()}, common)


def their_messages(folder: Path, schema: Any) -> None:
    def array(shape: Any, blob: Any) -> np.ndarray:
        return np.array(blob.data, "f4").reshape(list(shape))

    one = {"fc.0": np.arange(6, dtype="f4").reshape(2, 3)}
    blob = parse(schema.SingaBlob, convert(one, folder / "a.blobproto").read_bytes())
    expect("protobuf, SINGA's BlobProto", {"fc.0": array(blob.shape, blob)}, one)
    blobs = parse(schema.SingaBlobs, convert(one, folder / "a.blobprotos").read_bytes())
    found = {
        name: array(blob.shape, blob) for name, blob in zip(blobs.name, blobs.blob, strict=True)
    }
    expect("protobuf, SINGA's BlobProtos", found, one)
    blob = parse(schema.CaffeBlob, convert(one, folder / "a.binaryproto").read_bytes())
    expect("protobuf, Caffe's BlobProto", {"fc.0": array(blob.shape.dim, blob)}, one)

    net = schema.CaffeNet(name="net")
    blob = net.layer.add(name="fc", type="InnerProduct").blobs.add(
        shape={"dim": [2, 3]}, data=[9] * 6
    )
    (folder / "template").write_bytes(net.SerializeToString())
    path = convert(one, folder / "a.caffemodel", "--template", folder / "template")
    blob.data[:] = range(6)
    assert parse(schema.CaffeNet, path.read_bytes()) == net
    print("protobuf, Caffe's model: the template, with the new weights")


def our_messages(folder: Path, schema: Any) -> None:
    arrays = {"large": np.arange(1 << 20, dtype="f4"), "small": np.ones(3, "u1")}
    new = [convert(arrays, folder / "a.pblob"), convert(arrays, folder / "b.pblob", "--compress")]
    fixtures = PROJECT / "tests/fixtures"
    files = [parse(schema.File, path.read_bytes()) for path in [*new, *fixtures.rglob("*.pblob")]]
    assert arrays["large"].tobytes() in files[0].payloads and any(file.tables for file in files)
    roots = list(fixtures.rglob("*.pbroot"))
    for path in roots:
        root = parse(schema.Root, parse(schema.RootFile, path.read_bytes()).root)
        # Only a store's first root lists no step.
        assert root.steps or path.name == "root-0000000000.pbroot", path
    print(f"protobuf: no unknown field in {len(files)} .pblob files and {len(roots)} roots")


with tempfile.TemporaryDirectory() as temporary:
    Path(temporary, "theirs.proto").write_text(THEIR_SCHEMA)
    flags = [f"-I{temporary}", f"-I{PROJECT / 'proto'}", f"--python_out={temporary}"]
    assert protoc.main(["protoc", *flags, "theirs.proto", "parablob.proto"]) == 0
    sys.path.append(temporary)
    flat_formats(Path(temporary))
    their_messages(Path(temporary), importlib.import_module("theirs_pb2"))
    our_messages(Path(temporary), importlib.import_module("parablob_pb2"))
