"""A stand-in for Hugging Face, on loopback, that serves one folder as a repository."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NAME, COMMIT = "someone/tiny", "c" * 40


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        hub, path = self.server, self.path.partition("?")[0]
        files = [each for each in hub.folder.rglob("*") if each.is_file()]
        files = {each.relative_to(hub.folder).as_posix(): each for each in files}
        name = path.split("/", 5)[-1]
        if path.startswith(f"/api/models/{NAME}/tree/") and hub.lists and path.count("/") == 6:
            rows = [{"type": "file", "path": each, "size": 1, "oid": "0"} for each in files]
            return 200, json.dumps(rows).encode()
        if not path.startswith(f"/{NAME}/resolve/") or name not in files:
            return 404, b""
        hub.asked.add((path.split("/")[4], self.headers["Authorization"]))
        if self.command == "GET":
            hub.downloaded.append(name)
        return hub.statuses.get(name, 200), files[name].read_bytes()

    def do_GET(self):
        status, body = self.answer()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 200:
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder):
    """A missing file is a bare 404, as on a mirror. `statuses` can give a file another."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.folder, hub.lists, hub.statuses, hub.downloaded = folder, False, {}, []
        hub.asked = set()  # Each revision, with the token that came with it.
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
