"""Files on web servers and on a stand-in for the Hub, all on loopback."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import parablob
import pytest
import s3_server
import safetensors.torch
import torch
from support import PROJECT, assert_same, cli, python
from web_server import Site, serving

pytestmark = pytest.mark.usefixtures("in_a_new_folder")

WEIGHTS = {f"layer{at}": torch.arange(300_000.0) + at for at in range(8)}
FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving(Site()) as site:
        yield site


@pytest.fixture
def downloads():
    with serving(Site()) as site:
        yield site


@pytest.fixture
def hub(site, downloads, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", site.address)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    site.publish("team/model", FIRST, sharded(WEIGHTS), downloads)
    return site


def encoded(extension, weights=WEIGHTS):
    if extension == "safetensors":
        return safetensors.torch.save(weights)
    file = io.BytesIO()
    (torch.save if extension == "pt" else parablob.save)(weights, file)
    return file.getvalue()


def sharded(weights):
    places = {
        name: f"model-0000{at // 4 + 1}-of-00002.safetensors" for at, name in enumerate(weights)
    }
    files = {
        file: safetensors.torch.save(
            {name: weights[name] for name in places if places[name] == file}
        )
        for file in places.values()
    }
    index = json.dumps({"weight_map": places}).encode()
    return files | {"model.safetensors.index.json": index, "config.json": b"{}"}


@pytest.mark.parametrize("extension", ["pblob", "safetensors", "pt"])
def test_inspect_reads_the_headers_and_a_slice_little_more(site, extension):
    site.files[f"/a model@1.{extension}"] = encoded(extension)
    address = f"{site.address}/a%20model@1.{extension}?signed=a/b"
    assert "layer7" in cli("inspect", address)
    assert site.bytes_sent < 200_000
    assert parablob.open(address).lazy("layer3")[5:7].tolist() == [8, 9]
    assert site.bytes_sent < 2_000_000
    assert_same(WEIGHTS, parablob.load(address))
    assert all(path.endswith("?signed=a/b") for path, _ in site.requests)


@pytest.mark.parametrize(
    "faults",
    [
        {"has_ranges": False},
        {"has_ranges": False, "tells_length": False},
        {"has_ranges": False, "drops_after": 1_000_000},
        {"drops_after": 200_000},
        {"busy": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("extension", ["pblob", "safetensors"])
def test_a_poor_server_gives_the_same_values(site, extension, faults):
    site.files["/model"] = encoded(extension)
    vars(site).update(faults)
    assert_same(WEIGHTS, parablob.load(f"{site.address}/model"))


def test_failures_name_the_address_and_keep_its_secrets(site):
    with pytest.raises(parablob.NotFoundError, match=r"/absent\.pt.*404") as raised:
        parablob.open(f"{site.address}/absent.pt?key=hush")
    assert "hush" not in str(raised.value)
    site.files |= {
        "/page": b"<html>Sign in</html>",
        "/empty": b"",
        "/model": encoded("safetensors"),
    }
    assert "web page" in cli("inspect", f"{site.address}/page", status=2)
    assert "empty" in cli("inspect", f"{site.address}/empty", status=2)
    site.redirects["/loop"] = "/loop"
    assert "redirects" in cli("inspect", f"{site.address}/loop", status=2)
    with pytest.raises(parablob.UnsupportedError, match="only reads"):
        parablob.save({}, f"{site.address}/new.pblob")

    file = parablob.open(f"{site.address}/model")
    site.files["/model"] = encoded("safetensors", {k: -v for k, v in WEIGHTS.items()})
    with pytest.raises(parablob.StorageError, match="replaced"):
        file["layer5"]


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_file_with_no_tag_is_never_read_half_old_and_half_new(site, has_ranges):
    site.has_tags, site.has_ranges = False, has_ranges
    old = {"/model": encoded("safetensors")}
    new = {"/model": encoded("safetensors", {k: -v for k, v in WEIGHTS.items()})}
    site.files, site.drops_after = dict(old), 3_000_000
    file = parablob.open(f"{site.address}/model")
    assert_same(file["layer0"], WEIGHTS["layer0"])
    site.files |= new
    assert_same(file["layer7"], WEIGHTS["layer7"])

    site.files, site.drops_after, site.files_after_a_drop = dict(old), 3_000_000, new
    with pytest.raises(parablob.StorageError, match="replaced"):
        parablob.load(f"{site.address}/model")


def test_a_file_that_loses_its_tag_counts_as_replaced(site):
    site.files["/model"] = encoded("safetensors")
    file = parablob.open(f"{site.address}/model")
    site.has_tags = False
    with pytest.raises(parablob.StorageError, match="replaced"):
        file["layer5"]


@pytest.mark.parametrize("stalls_at", [0, 5_000_000, 9_000_000])
@pytest.mark.parametrize("call", ["load({!r})", "save(parablob.open({!r}), 'copy.pblob')"])
def test_ctrl_c_ends_a_wait_on_whichever_thread(site, call, stalls_at):
    site.files["/model"] = encoded("safetensors")
    site.stalls_at, site.has_stalled = stalls_at, threading.Event()
    # A shell's background job inherits an ignored SIGINT, and Python then installs no handler.
    program = "import signal, parablob; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    program += "parablob." + call.format(f"{site.address}/model")
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as child:
        try:
            assert site.has_stalled.wait(60)
            time.sleep(0.5)
            child.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in child.communicate(timeout=10)[1]
        finally:
            child.kill()


def commands_with(address):
    """Each place where a command takes a name, with the address in it."""
    yield from ([name, address, "--json"] for name in ("inspect", "verify"))
    yield ["inspect", address, "--key", "absent"]
    yield ["inspect", "mean.pblob", address]
    yield ["diff", address, "other.pblob"]
    yield ["diff", "other.pblob", address, "--json"]
    yield ["report", address, "--output", "page.html"]
    yield ["report", "mean.pblob", "--output", address]
    yield ["average", address, "mean.pblob", "--output", "both.safetensors", "--json"]
    yield ["average", address, "other.pblob", "--output", "unlike.pblob"]
    yield ["average", "mean.pblob", "--output", address]
    yield ["convert", address, "part.pblob", "--key", "absent"]
    for to in ([], ["--to", "pblob"], ["--to", "transformers"], ["--to", "trainer"]):
        yield ["convert", address, f"copy{len(''.join(to))}", *to]
        yield ["convert", "mean.pblob", address, *to]
    yield ["store", "add", "run", address, "--step", "1"]
    yield ["store", "add", address, "mean.pblob", "--step", "1"]
    yield from (["store", name, address] for name in ("list", "repair", "health"))
    yield ["store", "health", address, "mean.pblob", "--json"]
    yield ["store", "copy", address, "mirror"]
    yield ["store", "copy", "run", address]


def output_of(command):
    program = os.environ.get("PARABLOB_CLI", PROJECT / "target/debug/parablob")
    done = subprocess.run([program, *command], capture_output=True, text=True)
    assert done.returncode in (0, 1, 2), done.stderr
    return done.stdout + done.stderr


def calls_with(address):
    yield lambda: [(file := parablob.open(address)), file.lazy("w"), file.metadata]
    yield lambda: parablob.open(address)["absent"]
    yield lambda: parablob.open(Path(address))
    yield lambda: parablob.load(f"{address}@latest")
    yield lambda: parablob.load_into(address, {"absent": torch.ones(1)})
    yield lambda: parablob.load_into(address, {"w": torch.ones(1)})
    yield lambda: parablob.load_into(address, {}, strict=False)
    yield lambda: parablob.save({}, address)
    yield lambda: parablob.save({}, Path(address))
    yield lambda: parablob.Store(address)
    yield lambda: parablob.diff(address, "other.pblob")
    yield lambda: parablob.health([address, "mean.pblob"])
    yield lambda: parablob.average([address, "other.pblob"], "unlike.pblob")
    yield lambda: parablob.report([address], "from-python.html")


@pytest.mark.parametrize(
    "form",
    [
        "http://me:hush@{host}/model.safetensors?key=hush/hush.hush#hush",
        "http://{host}/absent?key=hush",
        "http://{host}/cut.pblob?key=hush",
        "http://{host}/moved?key=hush",
        "http://{host}/shards/model.safetensors.index.json?key=hush",
        "http://me:hush/hush@{host}/model.safetensors",
        "http:/me:hush@{host}/model.safetensors?key=hush",
        "HTTP://{host}/model.safetensors?key=hush",
        "s3://me:hush/hush@bucket/model.pblob",
        "az://box/model.pblob?sv=1&sig=hush",
        "hf://hush@team/model?token=hush",
    ],
)
def test_no_output_holds_the_secret_of_an_address(hub, form, recwarn, capfd, monkeypatch):
    # Should a bucket's address fail to be refused, its requests still stay on loopback.
    variables = {"AZURE_STORAGE_ENDPOINT": hub.address, "AZURE_STORAGE_SAS_TOKEN": "sig=0"}
    for name, value in (variables | s3_server.variables(hub)).items():
        monkeypatch.setenv(name, value)
    weights = {"w": torch.ones(3)}
    parablob.save(weights, "mean.pblob")
    parablob.save({"w": torch.ones(4)}, "other.pblob")
    hub.files["/model.safetensors"] = encoded("safetensors", weights)
    hub.files["/cut.pblob"] = encoded("pblob", weights)[:-9]
    hub.files["/shards/model.safetensors.index.json"] = b'{"weight_map": {"w": "lost.safetensors"}}'
    hub.redirects["/moved"] = "/gone?signature=hush"
    address = form.format(host=hub.address.removeprefix("http://"))
    said = [output_of(command) for command in commands_with(address)]
    for call in calls_with(address):
        try:
            said.append(repr(call()))
        except parablob.Error as error:
            said.append(f"{error} {error!r} {vars(error)} {error.__cause__} {error.__context__}")
    said += [*capfd.readouterr(), *(str(warning.message) for warning in recwarn)]
    for file in Path().rglob("*"):
        said.append(f"{file} {file.read_bytes() if file.is_file() else ''}")
    assert [text for text in said if "hush" in text] == []
    assert sum(form.split(":")[0] + ":/" in text for text in said) > 10


def test_a_long_read_takes_few_requests_and_no_byte_twice(site):
    values = torch.arange(40 << 20, dtype=torch.int32).view(1024, -1)
    site.files["/model"] = encoded("safetensors", {"w": values})
    # A target with gaps is filled a window at a time, by few threads.
    target = torch.zeros(1024, values.shape[1] + 1, dtype=torch.int32)[:, 1:]
    parablob.load_into(f"{site.address}/model", {"w": target})
    assert torch.equal(target, values)
    assert len(site.requests) < 80 and site.bytes_sent < 1.05 * values.nbytes


def test_a_model_on_the_hub_opens_by_name_revision_or_file(hub, downloads):
    assert "layer7" in cli("inspect", "hf://team/model")
    assert downloads.bytes_sent < 50_000
    assert "layer7" in cli("inspect", "hf://models/team/model")
    for rest in ["", "@main", f"@{FIRST}/model.safetensors.index.json"]:
        assert_same(WEIGHTS, parablob.load(f"hf://team/model{rest}"))
    assert len(parablob.open("hf://team/model/model-00002-of-00002.safetensors")) == 4
    for rest in ["other", "model@v2", "model/absent.bin"]:
        with pytest.raises(parablob.NotFoundError, match=f"hf://team/{rest}"):
            parablob.open(f"hf://team/{rest}")


def test_an_open_model_stays_at_its_commit(hub, downloads):
    file = parablob.open("hf://team/model")
    hub.publish("team/model", SECOND, sharded({k: -v for k, v in WEIGHTS.items()}), downloads)
    assert_same(WEIGHTS, dict(file))
    assert_same(-WEIGHTS["layer1"], parablob.open("hf://team/model")["layer1"])


SHARD = "model-00002-of-00002.safetensors"


def test_a_file_is_resolved_once_with_no_range_and_again_when_its_address_expires(hub, downloads):
    file = parablob.open(f"hf://models/team/model/{SHARD}")
    first, *others = file
    assert_same(WEIGHTS[first], file[first])
    assert hub.ranges == [None]

    pinned = f"/team/model/resolve/{FIRST}/{SHARD}"
    expired = hub.redirects[pinned].removeprefix(downloads.address)
    downloads.files["/renewed"] = downloads.files.pop(expired)
    hub.publish("team/model", SECOND, sharded({k: -v for k, v in WEIGHTS.items()}), downloads)
    hub.redirects[pinned] = f"{downloads.address}/renewed"
    for name in others:
        assert_same(WEIGHTS[name], file[name])
    assert hub.ranges == [None, None] and hub.requests[1][0] == pinned


@pytest.mark.parametrize("route", ["resolve", "blob"])
def test_a_link_from_the_hubs_pages_is_read_as_its_hf_address(hub, monkeypatch, route):
    hub.token = "hf_secret"
    monkeypatch.setenv("HF_TOKEN", hub.token)
    link = f"{hub.address}/team/model/{route}/main/model.safetensors.index.json?download=true"
    assert_same(WEIGHTS, parablob.load(link))
    assert set(hub.ranges) == {None}


@pytest.mark.parametrize("headers", [{"Retry-After": 2}, {"RateLimit": '"resolvers";r=0;t=2'}])
def test_a_rate_limit_is_waited_out_with_a_message(hub, headers):
    hub.busy, hub.refusal = 1, (429, headers)
    start = time.monotonic()
    assert "waiting 2 seconds" in cli("inspect", f"hf://team/model/{SHARD}")
    assert time.monotonic() - start >= 2 and len(hub.requests) == 2


def test_the_token_goes_to_the_hub_and_to_no_other_host(hub, downloads, monkeypatch):
    hub.token = "hf_secret"
    assert "private" in cli("inspect", "hf://team/model", status=2)
    os.mkdir("home")
    Path("home/token").write_text("hf_secret\n")
    assert_same(WEIGHTS, parablob.load("hf://team/model"))
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    assert "hf_other" not in cli("inspect", "hf://team/model", status=2)
    assert {token for _, token in downloads.requests} == {None}


def test_what_the_hubs_own_client_has_cached_is_not_fetched_again(hub, downloads, monkeypatch):
    download = "import huggingface_hub as hub, sys\n"
    download += "for file in sys.argv[1:]: hub.hf_hub_download('team/model', file)"
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    python("-c", download, *sharded(WEIGHTS))
    downloads.bytes_sent = 0
    assert_same(WEIGHTS, parablob.load("hf://team/model"))
    assert downloads.bytes_sent == 0
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_same(WEIGHTS, parablob.load("hf://team/model"))
    assert "offline" in cli("inspect", "hf://team/other", status=2)
    assert hub.requests == []


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_hub_that_is_down_or_refuses_leaves_the_cache_and_a_warning(hub, monkeypatch, is_gated):
    cache = Path("home/hub/models--team--model")
    for name, contents in {
        "refs/main": FIRST.encode(),
        f"snapshots/{FIRST}/model.safetensors": encoded("safetensors"),
    }.items():
        (cache / name).parent.mkdir(parents=True)
        (cache / name).write_bytes(contents)
    if is_gated:
        hub.busy, hub.refusal = 99, (401, {"X-Error-Code": "GatedRepo"})
        assert "accept its terms" in cli("inspect", "hf://team/other", status=2)
    else:
        with serving(Site()) as stopped:
            monkeypatch.setenv("HF_ENDPOINT", stopped.address)
    said = cli("inspect", "hf://team/model")
    assert "layer7" in said and f"using the cached commit {FIRST}" in said
