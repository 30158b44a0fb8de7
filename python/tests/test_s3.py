import multiprocessing
import os
import subprocess
import uuid

import parablob
import pytest
import ranks
import s3_server
import torch
from support import PROJECT, assert_same, cli, everything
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
    command = [
        "cargo",
        "test",
        "--workspace",
        "--all-features",
        "--test",
        "suite",
        "--",
        "--include-ignored",
        "store::",
        "store_parts::",
        "s3::",
    ]
    subprocess.run(
        command,
        cwd=PROJECT,
        env=os.environ | {"PARABLOB_TEST_S3": f"s3://{s3_server.BUCKET}/rust"},
        check=True,
    )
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
        is_commit = target in path and method == ("PUT" if target == "root-" else "POST")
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
