"""As much of the hub as fetching a file needs, on loopback. It serves <root>/<owner>/<name>/<revision>/."""

import contextlib
import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


def _commit(folder):
    return hashlib.sha1(b"".join(file.read_bytes() for file in sorted(folder.iterdir()))).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        status, headers, content = self._answer()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def _answer(self):
        if self.server.down or self.path.count("/") < 5:
            return 503 if self.server.down else 404, {}, b""
        _, owner, name, _, revision, file = map(unquote, self.path.split("/", 5))
        repository = self.server.root / owner / name
        if name == "gated":
            return 403, {"X-Error-Code": "GatedRepo"}, b""
        if not repository.is_dir():
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        folder = next((each for each in repository.iterdir() if revision in (each.name, _commit(each))), None)
        if folder is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if not (folder / file).exists():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": _commit(folder)}, b""
        content = (folder / file).read_bytes()
        return 200, {"X-Repo-Commit": _commit(folder), "ETag": hashlib.sha256(content).hexdigest()}, content

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_hub(root):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        hub.root, hub.requests, hub.down, hub.url = root, [], False, f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
