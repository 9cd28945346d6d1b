"""A loopback server that answers the queries with which W&B's client reads one run."""

import json
import re
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "k" * 40


class WandbServer(ThreadingHTTPServer):
    """Holds the run team/maths/abc123. `queries` lists the name and the variables of each request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rows, self.config, self.state, self.queries, self.status = [], {}, "running", [], 200
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def environment(self, home):
        """Return the variables that point the client here, and away from the user's own login and files."""
        folders = ("HOME", "WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR")
        login = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": KEY, "NETRC": str(home / ".netrc")}
        return dict.fromkeys(folders, str(home)) | login

    def answer(self, name, variables):
        if "viewer" in name.lower() or "entity" in name.lower():
            return {"viewer": {"id": "1", "entity": "team", "username": "user", "teams": {"edges": []}}}
        if (run_id := variables.get("name") or variables.get("run") or variables.get("runName")) != "abc123":
            return {"project": {"run": None}}
        first, end = variables.get("minStep", 0), variables.get("maxStep", 0)
        page = [json.dumps(row) for row in self.rows if first <= row["_step"] < end]
        run = {
            "id": "UnVu",
            "name": run_id,
            "displayName": "brisk-sun-7",
            "state": self.state,
            "config": json.dumps({key: {"value": value} for key, value in self.config.items()}),
            "sweepName": None,
            "historyLineCount": len(self.rows),
            "historyKeys": {"lastStep": self.rows[-1]["_step"], "keys": {}} if self.rows else None,
            "parquetHistory": {"parquetUrls": [], "liveData": [{"_step": row["_step"]} for row in self.rows]},
            "history": page[: variables.get("pageSize", 0)],
        }
        return {"project": {"run": run}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        name, variables = re.search(r"query\s+(\w*)", request["query"])[1], request.get("variables") or {}
        self.server.queries.append((name, variables))
        is_known = self.headers["Authorization"] == "Basic " + b64encode(f"api:{KEY}".encode()).decode()
        status = self.server.status if is_known else 401
        refusal = {"errors": [{"message": "try again" if is_known else "user is not logged in"}]}
        body = json.dumps({"data": self.server.answer(name, variables)} if status == 200 else refusal).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass
