import io
import json
import multiprocessing
import os
import socket
import sys
import time
import uuid

import numpy as np
import parablob
import pytest
import ranks
import s3_server
import torch
from support import assert_same, cli, everything, pass_the_rust_suite
from test_dcp import load_columns, save_rows

pytestmark = pytest.mark.skipif(
    "PARABLOB_MINIO" not in os.environ, reason="there is no S3 server; python/test.sh installs one"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server.serve(os.environ["PARABLOB_MINIO"], tmp_path_factory.mktemp("s3")) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def proxy(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.variables(server).items():
        monkeypatch.setenv(name, value)
    server.reset()
    return server


@pytest.fixture
def url():
    return f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}/a run"


def test_the_rust_suite_of_the_store_passes_on_a_faulty_server(proxy):
    proxy.now_and_then(0.004)
    filters = "store:: store_parts:: s3:: mirrors::only following::a_follower_is_right"
    pass_the_rust_suite(f"s3://{s3_server.BUCKET}/rust", filters.split(), "--include-ignored")
    assert len(set(proxy.faults)) == 5


def test_files_and_steps_survive_every_kind_of_fault(proxy, url):
    proxy.now_and_then(0.12)
    state = {"large": torch.randn(6 << 20), "all": everything()}
    parablob.save(state, f"{url}.pblob")
    assert_same(state, parablob.load(f"{url}.pblob"))
    store = parablob.Store(url, keep_last=2)
    for step in range(12):
        store.save(step, step)
    assert (store.steps(), store.load()) == ([10, 11], 11)
    cli("convert", f"{url}.pblob", f"{url}.safetensors", "--include", "large")
    cli("verify", url)


@pytest.mark.parametrize("target", ["root-", "uploadId"])
def test_a_lost_reply_to_a_commit_is_still_one_commit(proxy, url, target):
    store = parablob.Store(url)

    def lose_once(method, path):
        is_commit = (
            target in path
            and "root-0000000000" not in path
            and method == ("PUT" if target == "root-" else "POST")
        )
        return "lost reply" if is_commit and "lost reply" not in proxy.faults else None

    proxy.fault = lose_once
    store.save(1, torch.ones(3 << 20))
    assert "lost reply" in proxy.faults and store.steps() == [1] and store.load().sum() == 3 << 20


@pytest.mark.parametrize("target", ["partNumber=2", "root-"])
def test_a_failed_save_shows_no_step_and_aborts_its_upload(proxy, url, target):
    store = parablob.Store(url)
    store.save(1, "old")
    proxy.fault = lambda method, path: "refused" if method == "PUT" and target in path else None
    with pytest.raises(parablob.StorageError, match="s3://"):
        store.save(2, torch.randn(6 << 20))
    assert (store.steps(), store.load()) == ([1], "old")
    assert any(method == "DELETE" and "uploadId" in path for method, path in proxy.requests) == (
        target != "root-"
    )


def test_a_mebibyte_of_a_gibibyte_fetches_under_four(proxy, url):
    weight = torch.arange(1 << 28, dtype=torch.int32).view(1024, -1)
    parablob.save({"w": weight}, url)
    proxy.reset()
    assert torch.equal(
        parablob.open(url).lazy("w")[500:502, 1000:132072], weight[500:502, 1000:132072]
    )
    assert proxy.bytes_read < 4 << 20


def test_ranks_save_and_load_through_a_faulty_server(proxy, url):
    proxy.now_and_then(0.03)
    assert ranks.run(4, save_rows, url) == [0] * 4
    assert ranks.run(3, load_columns, url) == [0] * 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_use_what_its_parent_opened(url):
    parablob.save({"a": b"x", "w": torch.ones(2)}, url)
    file = parablob.open(url, framework="numpy")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(int(file["w"].sum()))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 2


def test_bad_settings_give_clear_errors_and_print_no_secret(proxy, url, monkeypatch):
    parablob.Store(url).save(1, "old")
    with pytest.raises(FileNotFoundError, match='no bucket "absent"'):
        parablob.Store("s3://absent/run")
    with pytest.raises(FileNotFoundError):
        parablob.load(f"{url}/absent")
    with monkeypatch.context() as changed:
        changed.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
        for command in (["store", "list", url], ["inspect", f"{url}/file"]):
            message = cli(*command, status=2)
            assert "refused the credentials" in message and "a-wrong-secret" not in message
    proxy.ignores_conditions = True
    assert "conditional puts" in cli("store", "add", url, f"{url}@1", "--step", 2, status=2)
    assert parablob.Store(url).steps() == [1]


def test_parts_are_equal_and_outlast_timeouts(proxy, url, monkeypatch):
    monkeypatch.setenv("AWS_READ_TIMEOUT", "1s")

    def trouble(method, path):
        if "partNumber=1" in path and "timed out" not in proxy.faults:
            return "timed out"
        return "slow" if "partNumber=2" in path else None

    proxy.fault = trouble
    values = torch.arange(7 << 20, dtype=torch.int32)
    parablob.save(values, url)
    assert proxy.faults.count("slow") == proxy.faults.count("timed out") == 1
    assert sorted(proxy.part_sizes)[1:] == [8 << 20] * 4
    assert torch.equal(parablob.load(url), values)


def test_an_older_object_with_the_same_end_does_not_pass_for_a_lost_upload(proxy, url):
    values = torch.zeros(3 << 20)
    parablob.save({"w": values}, f"{url}.safetensors")
    values[0] = 1
    proxy.fault = lambda method, path: (
        "no upload" if method == "POST" and "uploadId" in path else None
    )
    with pytest.raises(parablob.StorageError):
        parablob.save({"w": values}, f"{url}.safetensors")


@pytest.mark.parametrize("seconds", [5, pytest.param(62, marks=pytest.mark.slow)])
def test_a_save_outlasts_an_outage(proxy, url, seconds):
    store = parablob.Store(url)
    end = time.monotonic() + seconds
    kinds = ["busy", "cut request"]
    proxy.fault = lambda *_: proxy.random.choice(kinds) if time.monotonic() < end else None
    store.save(1, "late")
    assert time.monotonic() > end and store.load() == "late"


def test_the_number_of_attempts_can_be_set(proxy, url, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    proxy.fault = lambda *_: "busy"
    with pytest.raises(parablob.StorageError, match="503"):
        parablob.save(1, url)
    assert len(proxy.requests) == 3


@pytest.mark.parametrize("listens", [False, True])
def test_an_endpoint_that_never_answered_fails_in_seconds(url, monkeypatch, listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        start = time.monotonic()
        with pytest.raises(parablob.StorageError):
            parablob.Store(url)
    assert time.monotonic() - start < 15


@pytest.mark.parametrize("is_disabled", ["true", "false"])
@pytest.mark.parametrize("given", ["CONTAINER_CREDENTIALS_FULL_URI", "WEB_IDENTITY_TOKEN_FILE"])
def test_half_of_a_source_of_credentials_asks_nobody(proxy, url, monkeypatch, given, is_disabled):
    # The metadata endpoint is the proxy, so a request to it would be seen.
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", is_disabled)
    monkeypatch.setenv(f"AWS_{given}", os.environ["AWS_METADATA_ENDPOINT"])
    with pytest.raises(parablob.StorageError, match=f"incomplete: AWS_{given}"):
        parablob.load(url)
    assert not proxy.requests


@pytest.fixture
def config(monkeypatch, tmp_path):
    """Writes the profile "work", the only source of credentials and of the endpoint."""
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "work")

    def write(*lines):
        other = "[default]\naws_access_key_id = other\naws_secret_access_key = other\n"
        services = f"[services local]\ns3 =\n  endpoint_url = {endpoint}\n"
        own = "\n".join(["[profile work]", "services = local", *lines])
        (tmp_path / "config").write_text(f"{other}{services}{own}\n")

    return write


def program_that_gives_keys(path, seconds):
    """Each run of it adds its arguments to the file `runs` beside it."""
    keys = {"Version": 1, "AccessKeyId": s3_server.KEY, "SecretAccessKey": s3_server.SECRET}
    path.write_text(
        f"#!{sys.executable}\nimport datetime as d, json, sys\n"
        f"print(*sys.argv[1:], file=open({str(path.parent / 'runs')!r}, 'a'))\n"
        f"end = d.datetime.now(d.timezone.utc) + d.timedelta(seconds={seconds})\n"
        f"print(json.dumps({json.dumps(keys)} | {{'Expiration': end.isoformat()}}))\n"
    )
    path.chmod(0o755)
    return lambda: (path.parent / "runs").read_text().splitlines()


def test_a_profile_gives_keys_and_an_endpoint(config, url, tmp_path, monkeypatch):
    config()
    keys = f"aws_access_key_id={s3_server.KEY}\naws_secret_access_key={s3_server.SECRET}"
    (tmp_path / "credentials").write_text(f"# Keys\n[work]\n{keys}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    parablob.save(7, url)
    assert parablob.load(url) == 7
    monkeypatch.setenv("AWS_PROFILE", "wrok")
    assert "no such profile" in cli("inspect", url, status=2)


def test_credentials_are_renewed_before_they_expire(config, url, tmp_path):
    runs = program_that_gives_keys(tmp_path / "keys", seconds=6)
    config(f"credential_process = {tmp_path / 'keys'}")
    parablob.save(7, url)
    assert parablob.load(url) == 7 and len(runs()) == 1
    time.sleep(3.1)
    assert parablob.load(url) == 7 and len(runs()) == 2


def test_a_role_is_left_to_amazons_command(config, url, tmp_path, monkeypatch):
    config("role_arn = arn:aws:iam::1:role/trainer", "source_profile = default")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "version 2 of the AWS CLI" in cli("inspect", url, status=2)
    runs = program_that_gives_keys(tmp_path / "aws", seconds=3600)
    parablob.save(torch.ones(3 << 20), url)
    assert runs() == ["configure export-credentials --format process --profile work"]


def test_what_a_failing_program_prints_is_not_repeated(config, url):
    config("credential_process = echo hush")
    said = cli("inspect", url, status=2)
    assert "did not print credentials" in said and "hush" not in said


def test_a_bucket_in_another_region_is_followed(proxy, url):
    proxy.region = "eu-west-1"
    # Other variables make another client, which has not heard of the region.
    with pytest.MonkeyPatch.context() as env:
        env.setenv("AWS_REGION", "us-west-2")
        parablob.save(torch.ones(3 << 20), url)
        assert parablob.load(url).sum() == 3 << 20
    assert proxy.faults.count("moved") == 1


def test_a_resume_of_small_reused_tensors_reads_little_more_than_them(proxy, url):
    store = parablob.Store(url)
    state = [np.random.rand(256) for _ in range(600)]
    for step in range(3):
        state[step::3] = [np.random.rand(256) for _ in range(200)]
        store.save(step, state)
    proxy.reset()
    assert_same(state, parablob.Store(url).resume().state)
    assert proxy.bytes_read < 1.6 * 600 * 2048 and len(proxy.requests) < 100


def test_a_save_does_not_lean_on_a_chunk_that_a_resume_found_damaged(proxy, url):
    state = {"frozen": np.full(100_000, 1234.5)}
    parablob.Store(url).save(1, "first")
    parablob.Store(url).save(2, state)
    *_, written = (path for method, path in proxy.requests if method == "PUT" and "step-" in path)
    proxy.rot[written] = np.float64(1234.5).tobytes()
    with pytest.warns(UserWarning, match="step 2 was skipped"):
        assert parablob.Store(url).resume().step == 1
    parablob.Store(url).save(3, state)
    assert_same(state, parablob.Store(url).load(3))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_children_forked_during_a_save_can_use_s3(proxy, url):
    store = parablob.Store(url)
    store.save(1, 7)
    proxy.fault = lambda method, path: "slow" if "partNumber" in path else None
    pending = store.save_async(2, np.random.rand(3 << 20))
    children = [
        multiprocessing.get_context("fork").Process(target=lambda: os._exit(store.load(1)))
        for _ in range(8)
    ]
    for child in children:
        child.start()
    assert not pending.done()
    for child in children:
        child.join(30)
        child.kill()
    assert [child.exitcode for child in children] == [7] * 8 and pending.result().step == 2


def test_a_prefix_with_torchs_own_checkpoint_is_not_an_empty_store(url):
    assert parablob.dcp.load({}, url) is None
    parablob.save(1, f"{url}/.metadata")
    with pytest.raises(parablob.FormatError, match="not a store"):
        parablob.dcp.load({}, url)


def test_a_follower_fetches_only_deltas_and_a_mirror_goes_both_ways(proxy, url, tmp_path):
    weight = torch.randn(2 << 20).bfloat16()
    model, store = torch.zeros_like(weight), parablob.Store(url, compress=True, delta=True)
    turns = store.follow({"w": model}, timeout=0)
    for step in range(4):
        weight.view(torch.int16)[step::100] += 1
        added = store.save(step, {"w": weight}).added_bytes
        proxy.reset()
        assert next(turns) == step and torch.equal(model, weight)
        assert proxy.bytes_read < 2 * added + 30_000
    assert store.copy_to(tmp_path / "disk").steps == [0, 1, 2, 3]
    cli("store", "copy", tmp_path / "disk", f"{url} again")
    assert torch.equal(parablob.load(f"{url} again@latest")["w"], weight)
    assert parablob.health(f"{url} again").last_good == 3


def test_a_models_folder_goes_to_the_bucket_whole(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inner = io.BytesIO()
    parablob.save({"epoch": 3}, inner)
    files = {"notes.pblob": np.frombuffer(inner.getvalue(), np.uint8)}
    weights = {"model.safetensors": {"w": "w"}}
    parablob.save({"w": np.ones(3), "files": files, "weights": weights}, "step.pblob")
    arguments = ("convert", "step.pblob", url, "--to", "transformers")
    cli(*arguments, "--shard-size", "1KB")
    assert parablob.load(f"{url}/notes.pblob") == {"epoch": 3}
    assert parablob.load(f"{url}/model.safetensors.index.json")["w"].sum() == 3
    assert "instead" in cli(*arguments, status=2) and os.listdir() == ["step.pblob"]


def test_a_long_load_takes_few_requests_through_cut_replies(proxy, url):
    values = torch.arange(40 << 20, dtype=torch.int32)
    parablob.save({"w": values}, url)
    proxy.reset()
    proxy.fault = lambda method, path: "cut reply" if len(proxy.requests) % 3 == 2 else None
    assert torch.equal(parablob.load(url)["w"], values)
    assert proxy.faults.count(None) < 100


def test_opening_takes_two_requests_and_an_empty_object_is_called_empty(proxy, url):
    parablob.save({"w": torch.ones(1 << 18)}, url)
    proxy.reset()
    parablob.open(url)
    assert len(proxy.requests) == 2
    s3_server.put(proxy, "/tests/nothing", "")
    assert "empty" in cli("inspect", "s3://tests/nothing", status=2)
