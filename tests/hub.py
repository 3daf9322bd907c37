"""A Hub on the loopback address, which speaks enough of the real one's protocol for the real clients."""

import base64
import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants


def _sha(value):
    return hashlib.sha1(repr(value).encode()).hexdigest()


@dataclass
class Repository:
    private: bool = False
    commits: dict = field(default_factory=lambda: {_sha({}): {}})  # oldest first

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[_sha([self.head, files])] = files


@dataclass
class Hub:
    repositories: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    refuses_commits: bool = False

    def put(self, name, files, private=False):
        """Commit a folder, or a dict of names and bytes."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in Path(files).iterdir()}
        self.repositories.setdefault(name, Repository(private)).commit(files)
        return self.repositories[name].head


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send(self, body, status=200, **headers):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def create(self, request):
        name = f"{request.get('organization') or 'me'}/{request['name']}"
        url = {"url": f"{constants.ENDPOINT}/{name}"}
        if name in self.server.hub.repositories:
            return self.send(url, 409)
        private = bool(request.get("private")) or request.get("visibility") == "private"
        self.server.hub.repositories[name] = Repository(private)
        return self.send(url)

    def commit(self, name, repository, body):
        if self.server.hub.refuses_commits:
            return self.send({"error": "No room left"}, 403)
        files = dict(repository.files)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        repository.commit(files)
        return self.send(
            {"commitUrl": f"{constants.ENDPOINT}/{name}/commit/{repository.head}", "commitOid": repository.head}
        )

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        self.server.hub.requests.append(f"{self.command} {path}")
        if path == "/api/repos/create":
            return self.create(json.loads(body))
        if path == "/api/validate-yaml":
            return self.send({})
        found = re.match(r"(?:/api)?(?:/models|/datasets)?/([^/]+/[^/]+)/?([\w-]*)/?([^/]*)/?(.*)", path)
        if not found or found[1] not in self.server.hub.repositories:
            return self.send({}, 404, X_Error_Code="RepoNotFound")
        name, action, revision, file = found.groups()
        repository = self.server.hub.repositories[name]
        commit = revision if revision in repository.commits else repository.head
        files = repository.commits[commit]
        entries = [
            {"type": "file", "path": key, "size": len(value), "oid": _sha(value)} for key, value in files.items()
        ]
        if action == "commit":
            return self.commit(name, repository, body)
        if action == "preupload":
            listed = json.loads(body)["files"]
            return self.send({"files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in listed]})
        if action == "paths-info":
            return self.send([entry for entry in entries if entry["path"] in parse_qs(body.decode())["paths"]])
        if action == "tree" and not file:
            return self.send(entries)
        if action in ("", "revision"):
            siblings = [{"rfilename": key} for key in files]
            return self.send({"id": name, "sha": commit, "private": repository.private, "siblings": siblings})
        if action != "resolve" or file not in files:
            return self.send({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.send(files[file], X_Repo_Commit=commit, ETag=f'"{_sha(files[file])}"')

    do_GET = do_HEAD = do_POST = answer


@contextmanager
def serving(monkeypatch, folder):
    """Point huggingface_hub and datasets at a new Hub, with empty caches. No other host can be reached meanwhile."""
    import datasets

    def loopback_only(host, *arguments, **options):
        assert host == "127.0.0.1", f"a test tried to reach {host}"
        return lookup(host, *arguments, **options)

    lookup = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # which remembers its address
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "datasets")
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.shutdown()
            huggingface_hub.close_session()
