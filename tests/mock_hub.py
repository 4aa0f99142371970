"""A Hugging Face hub on a local port, which serves folders as repositories."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

TOKEN = "hf_of_the_tests"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name to folder, for the main branch
        self.revisions = {}  # (name, another branch or a tag) to folder
        self.gated, self.private = set(), set()  # which only TOKEN may read
        self.down = False
        self.sent = []  # (repository, file)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def replace_the_real_one(self, monkeypatch, folder):
        """This process and its children then know no other hub, and keep its cache and token in `folder`."""
        places = {"HF_HUB_CACHE": str(folder / "cache"), "HF_TOKEN_PATH": str(folder / "token")}
        for name, value in places.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_ENDPOINT", self.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE"):
            monkeypatch.delenv(name, raising=False)
        template = self.url + constants.HUGGINGFACE_CO_URL_TEMPLATE.removeprefix(constants.ENDPOINT)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)

    def folder_at(self, name, revision):
        folders = [folder for (owner, _), folder in self.revisions.items() if owner == name]
        by_commit = {commit_of(folder): folder for folder in [self.repositories[name], *folders]}
        if revision in ("", "main"):
            return self.repositories[name]
        return self.revisions.get((name, revision)) or by_commit.get(revision)

    def weights_sent(self):
        return sorted(f"{name}/{file}" for name, file in self.sent if file.endswith((".safetensors", ".bin")))

    def __exit__(self, *exception):
        self.shutdown()
        super().__exit__(*exception)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        parts = re.match(r"(/api/models)?/([^/]+/[^/]+)/?(\w*)/?([^/]*)/?(.*)", path).groups("")
        is_api, name, verb, revision, file = map(unquote, parts)
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if hub.down:
            return self._refuse(501, None, "The hub is down for repairs")  # a 503 is retried for long
        if token not in ("", TOKEN):
            return self._refuse(401, None, "Invalid credentials in Authorization header")
        if name not in hub.repositories or (name in hub.private and not token):
            return self._refuse(401, None, "Invalid username or password.")
        if not (folder := hub.folder_at(name, revision)):
            return self._refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        commit = commit_of(folder)
        files = {str(each.relative_to(folder)): each for each in folder.rglob("*") if each.is_file()}
        if is_api and verb == "tree":
            entries = [
                {"type": "file", "path": file, "size": each.stat().st_size, "oid": _digest(each.read_bytes())}
                for file, each in files.items()
            ]
            return self._answer(200, json.dumps(entries).encode())
        if is_api:
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self._answer(200, json.dumps(info).encode())
        if name in hub.gated and not token:  # whose list of files is public
            return self._refuse(401, "GatedRepo", f"Access to model {name} is restricted.")
        if file not in files:
            return self._refuse(404, "EntryNotFound", "Entry not found")
        if self.command == "GET":
            hub.sent.append((name, file))
        content = files[file].read_bytes()
        return self._answer(200, content, {"ETag": _digest(content), "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def _refuse(self, status, code, message):
        headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
        self._answer(status, json.dumps({"error": message}).encode(), headers)

    def _answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def commit_of(folder):
    return _digest(str(folder).encode())


def _digest(content):
    return hashlib.sha1(content).hexdigest()
