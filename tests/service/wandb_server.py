"""A loopback server for W&B's real client. It answers the queries of `wandb-core`, and keeps each run's history."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PROJECT = {"id": "1", "name": "griffins", "entity": {"id": "1", "name": "team"}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        answer = {}
        if self.path.endswith("/file_stream"):
            self.server.take(json.loads(body).get("files", {}).get("wandb-history.jsonl"))
        elif self.path.endswith("/graphql"):
            request = json.loads(body)
            answer = {"data": self.server.answer(request["query"], request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass


class WandbServer(ThreadingHTTPServer):
    """Holds one run. `history` has every row that arrived, so a repeated step shows."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.run_ids, self.history = f"http://127.0.0.1:{self.server_port}", set(), []
        self.env = {"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0" * 40}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def take(self, chunk):
        self.history += chunk["content"] if chunk else []

    def answer(self, query, variables):
        if "upsertBucket" in query:
            self.run_ids.add(variables["name"])
            run = {"id": "1", "name": variables["name"], "project": _PROJECT, "historyLineCount": len(self.history)}
            return {"upsertBucket": {"bucket": run}}
        if "RunResumeStatus" in query:
            return {"model": {**_PROJECT, "bucket": self._resume_status() if self.run_ids else None}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        viewer = {"id": "1", "entity": "team", "username": "team", "flags": "{}", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}}

    def _resume_status(self):
        counts = {"historyLineCount": len(self.history), "eventsLineCount": 0, "logLineCount": 0}
        tails = {"historyTail": json.dumps(self.history[-1:]), "eventsTail": "[]", "summaryMetrics": "{}"}
        return {"id": "1", **counts, **tails, "config": "{}", "wandbConfig": json.dumps({"t": {"1": []}})}

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
