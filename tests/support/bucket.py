"""Google Cloud Storage on loopback, with only whole-object writes, reads, lists and deletes."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

OBJECTS = "/storage/v1/b/bucket/o"
PAGE = 25


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        url, objects = urlsplit(self.path), self.server.objects
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query, name = dict(parse_qsl(url.query)), unquote(url.path.partition(f"{OBJECTS}/")[2])
        if "/b/bucket" not in url.path:
            return 404, {}
        match self.command, url.path.partition(OBJECTS)[0], bool(name):
            case "POST", "/upload", False if query["uploadType"] == "multipart":
                boundary = body.partition(b"\n")[0]
                _, about, data, _ = body.split(boundary)
                name = json.loads(about.partition(b"\n\n")[2])["name"]
                objects[name] = data.partition(b"\n\n")[2][:-1]
                return 200, self.describe(name, objects[name])
            case "GET", "", False:
                return 200, self.listing(query)
            case "GET", "" | "/download" as prefix, True:
                if (data := objects.get(name)) is None:
                    return 404, {}
                return 200, data if prefix else self.describe(name, data)
            case "DELETE", "", True:
                return 404 if objects.pop(name, None) is None else 200, {}
        self.server.refused.append(f"{self.command} {self.path}")  # Such as a copy or a compose.
        return 400, {}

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
        status, content = self.answer()
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        with contextlib.suppress(ConnectionError):  # The worker may have been killed.
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    def log_message(self, *arguments):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def bucket():
    """With `environment` set, gs://bucket is the dictionary `objects`."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.objects, server.refused = {}, []
        server.environment = {
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{server.server_port}",
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
    assert not server.refused
