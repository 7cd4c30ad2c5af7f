"""Reads the files that the W&B client writes offline, and stands in for its server on loopback."""

import dataclasses
import gzip
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

BLOCK = 32768


@dataclasses.dataclass
class SeenRun:
    id: str = ""
    project: str = ""
    entity: str = ""
    group: str = ""
    tags: list = dataclasses.field(default_factory=list)
    config: dict = dataclasses.field(default_factory=dict)
    summary: dict = dataclasses.field(default_factory=dict)
    history: list = dataclasses.field(default_factory=list)
    axes: dict = dataclasses.field(default_factory=dict)
    files: dict = dataclasses.field(default_factory=dict)
    kinds: set = dataclasses.field(default_factory=set)

    def curve(self, name, axis):
        return [(row[axis], row[name]) for row in self.history if name in row]


def _payloads(data):
    """After 7 bytes, chunks of checksum, length, type and payload, that never cross a block."""
    at, payload = 7, b""
    while at < len(data):
        if -at % BLOCK < 7:
            at += -at % BLOCK
        _, length, kind = struct.unpack_from("<IHB", data, at)
        payload += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # A whole record, or the last part of one.
            yield payload
            payload = b""


def read_offline(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    (path,) = folder.glob("*.wandb")
    run = SeenRun()
    for record in map(Record.FromString, _payloads(path.read_bytes())):
        run.kinds.add(record.WhichOneof("record_type"))
        if record.HasField("run"):
            run.id, run.group = record.run.run_id, record.run.run_group
            run.project, run.entity = record.run.project, record.run.entity
        if record.HasField("history"):
            run.history.append(values(record.history.item))
        if record.metric.step_metric:
            run.axes[record.metric.name] = record.metric.step_metric
        run.config |= values(record.config.update)
        run.summary |= values(record.summary.update)
        run.files |= {f.path: (folder / "files" / f.path).read_bytes() for f in record.files.files}
    return run


class Server(ThreadingHTTPServer):
    """As much of the protocol as the client needs. It appends each row, even one sent twice."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs, self.deleted, self.refused = {}, {}, {}  # The last two hold a status by id.
        self.faults = {}  # An HTTP status, or "hang", by the last part of a path.
        self.troubled, self.resume = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed in mid-request."""

    def graphql(self, operation, given):
        if operation == "RunResumeStatus":
            run = self.runs.get(given["name"])
            bucket = run and {
                "id": run.id,
                "name": run.id,
                "summaryMetrics": json.dumps(run.summary),
                "historyLineCount": len(run.history),
                "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
                "eventsLineCount": 0,
                "eventsTail": "[]",
                "logLineCount": 0,
                "config": json.dumps({key: {"value": v} for key, v in run.config.items()}),
                "tags": run.tags,
                "wandbConfig": '{"t": 1}',
            }
            return {"model": {"bucket": bucket}}
        if operation == "UpsertBucket":
            name = given["name"] or given["id"]
            run = self.runs.setdefault(name, SeenRun(name))
            run.group = given["groupName"] or run.group
            run.project = given["project"] or run.project
            run.tags = given["tags"] or run.tags
            config = json.loads(given["config"] or "{}")
            run.config |= {key: entry["value"] for key, entry in config.items()}
            project = {"name": run.project, "entity": {"name": "team"}}
            return {"upsertBucket": {"bucket": {"id": name, "name": name, "project": project}}}
        if operation == "CreateRunFiles":
            url = f"{self.url}/{given['run']}"
            files = [{"name": name, "uploadUrl": f"{url}/{name}"} for name in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "team"}, "serverInfo": {"features": []}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, (*_, run_id, leaf) = self.server, self.path.split("/")
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if fault := server.faults.get(leaf):
            server.troubled.set()
            if fault != "hang":
                return self._answer({}, fault)
            server.resume.wait()
        if self.command == "PUT":
            server.runs[run_id].files[leaf] = body
            return self._answer({})
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        if leaf == "graphql":
            operation, given = request.get("operationName"), request.get("variables")
            if operation == "UpsertBucket" and given["name"] in server.deleted:
                message = f"run {given['name']} was previously created and deleted"
                return self._answer(
                    {"errors": [{"message": message}]}, server.deleted[given["name"]]
                )
            if operation == "UpsertBucket" and (status := server.refused.get(given["name"])):
                return self._answer({"errors": [{"message": "refused"}]}, status)
            return self._answer({"data": server.graphql(operation, given)})
        lines = {name: file["content"] for name, file in request.get("files", {}).items()}
        run = server.runs[run_id]
        run.history += map(json.loads, lines.get("wandb-history.jsonl", []))
        for line in lines.get("wandb-summary.json", []):
            run.summary = json.loads(line)
        return self._answer({})

    do_PUT = do_POST

    def _answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
