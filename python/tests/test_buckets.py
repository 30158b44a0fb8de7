"""gs:// and az://. Azure's emulator is installed by `.ci/full peers`."""

import base64
import contextlib
import email.utils
import hmac
import http.client
import json
import os
import socket
import subprocess
import time

import parablob
import pytest
import s3_server
import torch
from support import PROJECT, assert_same, cli, everything
from web_server import Site, serving

ACCOUNT, KEY = "parablob", base64.b64encode(b"a key for tests").decode()


def create_container(port):
    headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    signed = "PUT" + "\n" * 12 + "".join(f"{name}:{value}\n" for name, value in headers.items())
    signed += f"/{ACCOUNT}/{ACCOUNT}/tests\nrestype:container"
    signature = base64.b64encode(hmac.digest(base64.b64decode(KEY), signed.encode(), "sha256"))
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature.decode()}"
    for _ in range(600):
        server = http.client.HTTPConnection("127.0.0.1", port)
        with contextlib.suppress(ConnectionError), contextlib.closing(server):
            server.request("PUT", f"/{ACCOUNT}/tests?restype=container", headers=headers)
            assert server.getresponse().status == 201
            return
        time.sleep(0.1)
    raise TimeoutError("Azurite did not start")


@contextlib.contextmanager
def azure(folder):
    if "PARABLOB_AZURITE" not in os.environ:
        pytest.skip("there is no Azurite")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ["PARABLOB_AZURITE"], "--silent", "--disableTelemetry"]
    command += ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--location", folder]
    settings = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server:
        try:
            create_container(port)
            yield {
                "AZURE_STORAGE_ACCOUNT": ACCOUNT,
                "AZURE_STORAGE_KEY": KEY,
                "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/{ACCOUNT}",
            }
        finally:
            server.kill()


@contextlib.contextmanager
def google(folder):
    """Google's XML interface is S3's, but for its credentials and its conditions."""
    if "PARABLOB_MINIO" not in os.environ:
        pytest.skip("there is no MinIO")

    def translate(headers):
        assert headers.pop("authorization") == "Bearer a-token"
        if headers.pop("x-goog-if-generation-match", None) == "0":
            headers["if-none-match"] = "*"
        return headers

    # With this policy, MinIO takes unsigned requests.
    everyone = {"Effect": "Allow", "Principal": "*", "Action": "s3:*"}
    everyone["Resource"] = ["arn:aws:s3:::tests", "arn:aws:s3:::tests/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [everyone]})
    with s3_server.serve(os.environ["PARABLOB_MINIO"], folder) as proxy:
        address = f"http://127.0.0.1:{proxy.server_port}"
        signed = [
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-u",
            f"{s3_server.KEY}:{s3_server.SECRET}",
        ]
        signed += ["--noproxy", "*", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        put = ["curl", "-sSf", "-X", "PUT", "-d", policy, *signed, f"{address}/tests?policy="]
        subprocess.run(put, check=True)
        proxy.translate = translate
        yield {"GOOGLE_BEARER_TOKEN": "a-token", "GOOGLE_BASE_URL": address}


@pytest.fixture(scope="module", params=["gs", "az"])
def bucket(request, tmp_path_factory):
    serve = {"gs": google, "az": azure}[request.param]
    with serve(tmp_path_factory.mktemp("bucket")) as variables, pytest.MonkeyPatch.context() as env:
        for name in [name for name in os.environ if name.startswith(("GOOGLE_", "AZURE_"))]:
            env.delenv(name)
        for name, value in (variables | {"NO_PROXY": "127.0.0.1"}).items():
            env.setenv(name, value)
        yield f"{request.param}://tests"


def test_files_and_steps_come_back(bucket):
    state = {"large": torch.randn(6 << 20), "all": everything()}
    parablob.save(state, f"{bucket}/a file.pblob")
    assert_same(state, parablob.load(f"{bucket}/a file.pblob"))
    store = parablob.Store(f"{bucket}/a run", keep_last=2)
    for step in range(4):
        store.save(step, state | {"step": step})
    assert store.steps() == [2, 3]
    assert_same(state | {"step": 3}, store.load())
    cli("verify", f"{bucket}/a run")
    assert "absent" in cli("inspect", f"{bucket}/absent.pblob", status=2)


def test_azures_connection_string_is_understood_and_never_printed(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serving(Site()) as site:
        account = f"AccountName={ACCOUNT};BlobEndpoint={site.address}/{ACCOUNT}"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"{account};AccountKey={KEY};")
        assert "no such object" in cli("inspect", "az://tests/a.pblob", status=2)
        path, signature = site.requests[0]
        assert path == f"/{ACCOUNT}/tests/a.pblob" and signature.startswith(f"SharedKey {ACCOUNT}:")

        site.busy, site.refusal = 99, (400, {})
        signed = f"{account};SharedAccessSignature=sv=1&sig=hush"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", signed)
        said = cli("inspect", "az://tests/a.pblob", status=2)
        assert "sig=hush" in site.requests[-1][0] and "400" in said and "hush" not in said


@pytest.mark.slow
def test_the_rust_suite_of_the_store_passes(bucket):
    command = "cargo test --workspace --all-features --test suite -- store:: store_parts::"
    settings = os.environ | {"PARABLOB_TEST_S3": f"{bucket}/rust"}
    subprocess.run(command.split(), cwd=PROJECT, env=settings, check=True)
