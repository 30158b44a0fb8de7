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
from pathlib import Path

import parablob
import pytest
import s3_server
import torch
from support import assert_same, cli, everything, pass_the_rust_suite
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
        s3_server.put(proxy, "/tests?policy=", policy)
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


def test_an_object_that_was_replaced_is_not_read(bucket):
    parablob.save({"w": torch.ones(1 << 18)}, f"{bucket}/replaced.pblob")
    file = parablob.open(f"{bucket}/replaced.pblob")
    parablob.save({"w": torch.zeros(1 << 18)}, f"{bucket}/replaced.pblob")
    with pytest.raises(parablob.StorageError, match="replaced while it was open"):
        file["w"]


def test_the_other_spellings_of_an_address_name_the_same_store(bucket):
    others = {
        "gs://tests": ["gcs://tests"],
        "az://tests": ["abfs://tests", f"abfss://tests@{ACCOUNT}.dfs.core.windows.net"],
    }
    parablob.Store(f"{bucket}/spelled").save(7, {"w": torch.ones(2)})
    for other in others[bucket]:
        assert parablob.Store(f"{other}/spelled").steps() == [7]
        assert_same({"w": torch.ones(2)}, parablob.load(f"{other}/spelled@7"))


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A server that has no objects. It also stands in for every metadata service."""
    own = ("GOOGLE_", "AZURE_", "CLOUDSDK_", "MSI_", "STORAGE_EMULATOR", "NO_GCE", "IDENTITY_")
    for name in [name for name in os.environ if name.startswith(own)]:
        monkeypatch.delenv(name)
    with serving(Site()) as site:
        host = site.address.removeprefix("http://")
        variables = {"GCE_METADATA_HOST": host, "GCE_METADATA_IP": host, "NO_PROXY": "127.0.0.1"}
        variables |= {"IDENTITY_ENDPOINT": f"{site.address}/identity", "HOME": str(tmp_path)}
        variables |= {"GOOGLE_BASE_URL": site.address, "AZURE_STORAGE_ENDPOINT": site.address}
        for name, value in (variables | {"PATH": f"{tmp_path}:/bin"}).items():
            monkeypatch.setenv(name, value)
        yield site


def install(name, script):
    """A stand-in for a service's command, on the `site` fixture's path."""
    program = Path.home() / name
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)


def credentials_sent(site, scheme):
    assert "no such object" in cli("inspect", f"{scheme}://tests/a.pblob", status=2)
    return site.requests[-1][1]


def test_googles_credentials_are_looked_for_in_its_libraries_order(site, tmp_path, monkeypatch):
    assert "gcloud auth application-default login" in cli("inspect", "gs://tests/a", status=2)
    token = "/computeMetadata/v1/instance/service-accounts/default/token"
    site.files[token] = b'{"access_token": "of-the-instance", "expires_in": 3600}'
    assert credentials_sent(site, "gs") == "Bearer of-the-instance"
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    assert "no credentials" in cli("inspect", "gs://tests/a", status=2)

    install("gcloud", 'basename "$GOOGLE_APPLICATION_CREDENTIALS"')
    for name in ("application_default_credentials.json", "named.json"):
        (tmp_path / name).write_text('{"type": "external_account"}')
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    assert credentials_sent(site, "gs") == "Bearer application_default_credentials.json"
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "named.json"))
    assert credentials_sent(site, "gs") == "Bearer named.json"

    monkeypatch.setenv("STORAGE_EMULATOR_HOST", site.address.removeprefix("http://"))
    monkeypatch.delenv("GOOGLE_BASE_URL")
    assert credentials_sent(site, "gs") is None


def test_azures_credentials_are_looked_for_in_its_libraries_order(site, tmp_path, monkeypatch):
    assert "az login" in cli("inspect", "az://tests/a", status=2)
    (tmp_path / ".azure").mkdir()
    (tmp_path / ".azure/azureProfile.json").write_text("{}")
    install("az", """echo '{"accessToken": "of-the-command", "expires_on": 4102444800}'""")
    assert credentials_sent(site, "az") == "Bearer of-the-command"

    site.files["/identity"] = b'{"access_token": "of-the-machine", "expires_on": "4102444800"}'
    assert credentials_sent(site, "az") == "Bearer of-the-machine"
    site.files["/job"] = b'{"access_token": "of-the-job", "expires_on": 4102444800}'
    monkeypatch.setenv("MSI_ENDPOINT", f"{site.address}/job")
    monkeypatch.setenv("MSI_SECRET", "hush")
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", os.environ["IDENTITY_ENDPOINT"])
    monkeypatch.delenv("IDENTITY_ENDPOINT")
    assert credentials_sent(site, "az") == "Bearer of-the-job"

    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "dev")
    assert credentials_sent(site, "az") == "Bearer of-the-command"
    monkeypatch.setenv("AZURE_CLIENT_SECRET", "hush")
    assert "incomplete" in cli("inspect", "az://tests/a", status=2)


@pytest.mark.parametrize(
    ("scheme", "name", "value"),
    [
        ("az", "AZURE_STORAGE_ACCOUNT_KEY", "hush, not base64"),
        ("az", "AZURE_STORAGE_SAS_TOKEN", "hush"),
        ("az", "AZURE_STORAGE_CONNECTION_STRING", "hush"),
        ("az", "AZURE_STORAGE_ENDPOINT", "http://127.0.0.1:1/?sig=hush"),
        ("gs", "GOOGLE_SERVICE_ACCOUNT_KEY", '"hush"'),
        ("gs", "GOOGLE_APPLICATION_CREDENTIALS", '{"private_key": "hush"}'),
        ("gs", "GOOGLE_SERVICE_ACCOUNT", '{"private_key": "hush"}'),
    ],
)
def test_a_bad_setting_is_named_and_never_quoted(site, monkeypatch, scheme, name, value):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", ACCOUNT)
    monkeypatch.setenv(name, value)
    said = cli("inspect", f"{scheme}://tests/a", status=2)
    assert name in said and "hush" not in said and not site.requests


def test_a_folders_marker_is_no_file_in_it(site, monkeypatch):
    monkeypatch.setenv("GOOGLE_BEARER_TOKEN", "a-token")
    marker = "<Key>model/</Key><Size>0</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
    site.files["/tests"] = (
        f"<ListBucketResult><Contents>{marker}</Contents></ListBucketResult>".encode()
    )
    assert "no such object" in cli("inspect", "gs://tests/model", status=2)


def test_azures_conflicts_are_not_taken_for_a_name_in_use(site, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sig=hush")
    site.busy, site.refusal = 99, (409, {"x-ms-error-code": "BlobArchived"})
    assert "BlobArchived" in cli("inspect", "az://tests/a", status=2)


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
    pass_the_rust_suite(f"{bucket}/rust", ["store::", "store_parts::"])
