"""A web server on loopback that can go wrong, and that answers as the Hub does."""

import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit


class Site(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answer)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.files, self.redirects, self.headers = {}, {}, {}
        self.files_after_a_drop = {}
        self.requests, self.ranges, self.bytes_sent = [], [], 0
        self.has_ranges = self.has_tags = self.tells_length = True
        self.token = self.drops_after = None
        self.busy = 0
        self.stalls_at = self.has_stalled = None
        self.refusal = (503, {})

    def publish(self, name, commit, files, downloads):
        """A model on the Hub's main branch, whose bytes another site serves."""
        listing = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        for revision in ("main", commit):
            self.files[f"/api/models/{name}/revision/{revision}"] = json.dumps(listing).encode()
            for file, contents in files.items():
                path = f"/{name}/resolve/{revision}/{file}"
                digest = hashlib.sha256(contents).hexdigest()
                downloads.files[f"/{digest}"] = contents
                self.redirects[path] = f"{downloads.address}/{digest}"
                self.headers[path] = {
                    "X-Repo-Commit": commit,
                    "X-Linked-Etag": f'"{digest}"',
                    "X-Linked-Size": len(contents),
                }

    def handle_error(self, request, client_address):
        """Clients hang up once they have what they need."""


class Answer(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site, path = self.server, unquote(urlsplit(self.path).path)
        site.requests.append((self.path, self.headers.get("Authorization")))
        site.ranges.append(self.headers.get("Range"))
        if site.busy > 0:
            site.busy -= 1
            return self.send(*site.refusal)
        if site.token and self.headers.get("Authorization") != f"Bearer {site.token}":
            return self.send(401)
        if path in site.redirects:
            return self.send(302, {"Location": site.redirects[path], **site.headers.get(path, {})})
        if path not in site.files:
            return self.send(404)
        contents = site.files[path]
        headers = {"ETag": f'"{hash(contents)}"'} if site.has_tags else {}
        if not (site.has_ranges and "Range" in self.headers):
            return self.send(200, headers, contents)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if site.stalls_at is not None and first <= site.stalls_at <= last:
            site.has_stalled.set()
            return self.rfile.read()
        if first >= len(contents):
            return self.send(416, {"Content-Range": f"bytes */{len(contents)}"})
        last = min(last, len(contents) - 1)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(contents)}"
        self.send(206, headers, contents[first : last + 1])

    do_HEAD = do_GET

    def send(self, status, headers=None, body=b""):
        site = self.server
        self.send_response_only(status)
        for header in (headers or {}).items():
            self.send_header(*header)
        if site.tells_length:
            self.send_header("Content-Length", len(body))
        self.end_headers()
        sent = body[: site.drops_after]
        self.close_connection = len(sent) < len(body) or not site.tells_length
        if len(sent) < len(body):
            site.files |= site.files_after_a_drop
        # Without ranges or tags a client starts again, and so must get further each time.
        if len(sent) < len(body) and not (site.has_ranges and site.has_tags):
            site.drops_after *= 2
        if self.command == "GET":
            site.bytes_sent += len(sent)
            self.wfile.write(sent)


@contextlib.contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
