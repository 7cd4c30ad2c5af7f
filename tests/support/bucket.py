"""Google Cloud Storage on loopback, with only whole-object writes, reads, lists and deletes."""

import asyncio
import collections
import contextlib
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote, unquote, urlsplit

OBJECTS = "/storage/v1/b/bucket/o"
PAGE = 25


class Handler(BaseHTTPRequestHandler):
    def answer(self, body):
        url, objects = urlsplit(self.path), self.server.objects
        query, name = dict(parse_qsl(url.query)), unquote(url.path.partition(f"{OBJECTS}/")[2])
        if "/b/bucket" not in url.path:
            return 404, {}
        if url.path.endswith("/b/bucket/storageLayout"):
            return 200, {"locationType": self.server.location_type}
        match self.command, url.path.partition(OBJECTS)[0], bool(name):
            case "POST", "/upload", False if query["uploadType"] == "multipart":
                boundary = body.partition(b"\n")[0]
                _, about, data, _ = body.split(boundary)
                name = json.loads(about.partition(b"\n\n")[2])["name"]
                return self.store(name, data.partition(b"\n\n")[2][:-1], query)
            case "POST", "/upload", False if query["uploadType"] == "resumable":
                place = f"{self.server.url}/upload{OBJECTS}/{quote(json.loads(body)['name'])}"
                self.more_headers["Location"] = place
                return 200, {}
            case "POST", "/upload", True:  # The only piece of a resumable upload.
                assert self.headers["Content-Range"] == f"bytes 0-{len(body) - 1}/{len(body)}"
                return self.store(name, body, query)
            case "GET", "", False:
                return 200, self.listing(query)
            case "GET", "" | "/download" as prefix, True:
                if (data := objects.get(name)) is None:
                    return 404, {}
                self.more_headers["X-Goog-Generation"] = self.generation(name)
                return 200, data if prefix else self.describe(name, data)
            case "DELETE", "", True:
                return 404 if objects.pop(name, None) is None else 200, {}
        self.server.refused.append(f"{self.command} {self.path}")  # Such as a copy or a compose.
        return 400, {}

    def generation(self, name):
        return str(1 + self.server.writes[name] if name in self.server.objects else 0)

    def store(self, name, data, query):
        if query.get("ifGenerationMatch", self.generation(name)) != self.generation(name):
            return 412, {}
        if self.server.writes[name] >= self.server.most_writes:
            return 429, {}
        self.server.writes[name] += 1
        self.server.objects[name] = data
        return 200, self.describe(name, data)

    def describe(self, name, data):
        return {"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(data))}

    def listing(self, query):
        prefix, entries = query.get("prefix", ""), {}
        for name, data in self.server.objects.copy().items():
            if name.startswith(prefix):
                head, slash, _ = name.removeprefix(prefix).partition(query.get("delimiter", "\0"))
                entries[prefix + head + slash] = None if slash else self.describe(name, data)
        names = sorted(name for name in entries if name > query.get("pageToken", ""))
        return {
            "kind": "storage#objects",
            "items": [entries[name] for name in names[:PAGE] if entries[name]],
            "prefixes": [name for name in names[:PAGE] if not entries[name]],
        } | ({"nextPageToken": names[PAGE - 1]} if names[PAGE:] else {})

    def respond(self):
        body, self.more_headers = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        fault = self.server.fault(self.command, unquote(self.path), body)
        with self.server.lock:
            status, content = (fault, {}) if fault else self.answer(body)
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        with contextlib.suppress(ConnectionError):  # The worker may have been killed.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            for header in self.more_headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def bucket():
    """With `environment` set, gs://bucket is the dictionary `objects`.

    A test may set `fault`, which sees each request first and may give a status for it, and
    `most_writes`, after which a name answers 429, as a real one does for the rest of the second.
    """
    from gcsfs.core import GCSFileSystem

    GCSFileSystem.clear_instance_cache()
    with Server(("127.0.0.1", 0), Handler) as server:
        server.objects, server.refused = {}, []
        server.writes, server.most_writes = collections.Counter(), math.inf
        server.fault, server.location_type = lambda method, path, body: None, "region"
        server.url, server.lock = f"http://127.0.0.1:{server.server_port}", threading.Lock()
        server.environment = {
            "STORAGE_EMULATOR_HOST": server.url,
            "FSSPEC_GS_TOKEN": "anon",
        }
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
    assert not server.refused


def without_pauses(monkeypatch):
    """gcsfs then makes its six tries at once, and not over half a minute."""
    sleep = asyncio.sleep
    monkeypatch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=lambda _: sleep(0)))
