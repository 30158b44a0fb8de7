"""A real S3 server on loopback, behind a proxy that can go wrong."""

import contextlib
import http.client
import http.server
import os
import random
import socket
import subprocess
import threading
import time

KEY, SECRET, BUCKET = "parablob", "a-secret-for-tests", "tests"
ERRORS = {"timed out": (400, "RequestTimeout"), "no upload": (404, "NoSuchUpload")}


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream = upstream
        self.reset()

    def reset(self):
        self.random = random.Random(0)
        self.fault = lambda method, path: None
        self.ignores_conditions = False
        self.region = None
        self.translate = lambda headers: headers
        self.requests, self.faults, self.bytes_read = [], [], 0
        self.part_sizes = []
        self.rot = {}
        """For an object's path, bytes of it that are read as zeros."""

    def now_and_then(self, chance):
        kinds = ["busy", "cut request", "lost reply", "cut reply"]
        self.fault = lambda method, path: (
            self.random.choice(kinds) if self.random.random() < chance else None
        )

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


class Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, length = self.server, int(self.headers.get("Content-Length", 0))
        fault = proxy.fault(self.command, self.path)
        if proxy.region and f"/{proxy.region}/s3/" not in self.headers["Authorization"]:
            fault = "moved"
        proxy.requests.append((self.command, self.path))
        proxy.faults.append(fault)
        self.close_connection = fault in ("cut request", "lost reply", "cut reply")
        if fault == "slow":
            time.sleep(2)
        body = self.rfile.read(length // 2 if fault == "cut request" else length)
        if fault == "cut request":
            return
        if "partNumber" in self.path:
            proxy.part_sizes.append(length)
        if fault in ERRORS:
            status, code = ERRORS[fault]
            text = f"<Error><Code>{code}</Code></Error>".encode()
            return self.answer(status, [("Content-Length", str(len(text)))], text)
        if fault == "moved":
            headers = [("x-amz-bucket-region", proxy.region), ("Content-Length", "0")]
            return self.answer(301, headers, b"")
        if fault in ("busy", "refused"):
            return self.answer(503 if fault == "busy" else 400, [("Content-Length", "0")], b"")
        if proxy.ignores_conditions and "If-None-Match" in self.headers:
            return self.answer(200, [("ETag", '"0"'), ("Content-Length", "0")], b"")
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream)) as server:
            server.request(self.command, self.path, body, proxy.translate(dict(self.headers)))
            reply = server.getresponse()
            data = reply.read()
        if rotten := proxy.rot.get(self.path):
            data = data.replace(rotten, bytes(len(rotten)))
        if fault != "lost reply":
            proxy.bytes_read += len(data)
            headers = [
                (name, value)
                for name, value in reply.getheaders()
                if name.lower() not in ("transfer-encoding", "connection")
            ]
            if reply.getheader("Content-Length") is None:
                headers.append(("Content-Length", str(len(data))))
            self.answer(
                reply.status, headers, data[: len(data) // 2] if fault == "cut reply" else data
            )

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


@contextlib.contextmanager
def serve(program, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / BUCKET).mkdir()
    settings = {
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "HOME": str(folder.parent),
        "PATH": os.environ["PATH"],
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", folder]
    with (
        subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL) as server,
        Proxy(port) as proxy,
    ):
        try:
            _wait_until_ready(port)
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            yield proxy
            proxy.shutdown()
        finally:
            server.kill()


def _wait_until_ready(port):
    for _ in range(600):
        with (
            contextlib.suppress(OSError),
            contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as server,
        ):
            server.request("GET", "/minio/health/cluster")
            if server.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise TimeoutError("the S3 server did not start")


def put(proxy, path, text):
    """A signed request that parablob would not make."""
    signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "-u", f"{KEY}:{SECRET}"]
    signed += ["--noproxy", "*", "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
    address = f"http://127.0.0.1:{proxy.server_port}{path}"
    subprocess.run(["curl", "-sSf", "-X", "PUT", "-d", text, *signed, address], check=True)


def variables(proxy):
    """Static keys and a loopback endpoint, so that no client looks for credentials elsewhere."""
    address = f"http://127.0.0.1:{proxy.server_port}"
    return {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_ENDPOINT_URL": address,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_METADATA_ENDPOINT": address,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
