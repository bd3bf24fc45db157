"""A mock Hub server on the loopback interface, with the endpoints that pushing and loading use."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_test"


class Hub(ThreadingHTTPServer):
    """The token's owner is `me`, and can only read what others own."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # Files by repository and revision, which is a branch or a commit.
        self.repositories, self.private = {}, set()
        self.fails_commits = self.fails_reads = self.is_mirror = False

    def commit(self, name, files, branch="main"):
        self.repositories.setdefault(name, {}).update({branch: files, _compute_sha(files): files})

    def publish(self, name, directory):
        self.commit(name, {file.name: file.read_bytes() for file in directory.iterdir()})


def _compute_sha(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


def _describe_file(path, content):
    """A full model is stored in LFS, where the blob is only a pointer."""
    if path == "model.safetensors":
        lfs = {"size": len(content), "sha256": hashlib.sha256(content).hexdigest(), "pointerSize": 130}
        return {"rfilename": path, "blobId": "0" * 40, "lfs": lfs}
    return {"rfilename": path, "blobId": hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def send_reply(self, status, body, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        if self.server.fails_reads:
            return self.send_reply(501, {})
        path = self.path.partition("?")[0]
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        api_match = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?", path)
        name, revision = (
            (file[1], file[2]) if file else (api_match[1], api_match[3] or "main") if api_match else (None, None)
        )
        if (files := self.server.repositories.get(name, {}).get(revision)) is None:
            return self.send_reply(404, {}, X_Error_Code="RepoNotFound" if name else "EntryNotFound")
        etags = {path: hashlib.sha1(content).hexdigest() for path, content in files.items()}
        if file and file[3] in files:
            return self.send_reply(200, files[file[3]], ETag=etags[file[3]], X_Repo_Commit=_compute_sha(files))
        if file and self.server.is_mirror:
            return self.send_reply(404, {})
        if file:
            return self.send_reply(404, {}, X_Error_Code="EntryNotFound", X_Repo_Commit=_compute_sha(files))
        if api_match[2] == "tree":
            return self.send_reply(
                200, [{"type": "file", "path": p, "size": len(files[p]), "oid": etags[p]} for p in files]
            )
        siblings = [_describe_file(path, content) for path, content in files.items()]
        self.send_reply(
            200, {"id": name, "sha": _compute_sha(files), "private": name in self.server.private, "siblings": siblings}
        )

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/api/validate-yaml":
            return self.send_reply(200, {})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.send_reply(401, {"error": "Invalid token"})
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name, action, branch = f"{request['organization'] or 'me'}/{request['name']}", "create", "main"
        else:
            name, action, branch = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)/([^/?]+)", self.path).groups()
        if not name.startswith("me/"):
            return self.send_reply(403, {"error": "You have read access only"})
        if action == "create":
            exists = name in hub.repositories
            if not exists:
                hub.commit(name, {})
                hub.private |= {name} if request.get("private") or request.get("visibility") == "private" else set()
            return self.send_reply(409 if exists else 200, {"url": f"{hub.url}/{name}"})
        if action == "branch":
            hub.repositories[name].setdefault(branch, hub.repositories[name]["main"])
            return self.send_reply(200, {})
        if action == "preupload":
            modes = [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.send_reply(200, {"files": modes})
        if hub.fails_commits:
            return self.send_reply(400, {"error": "Storage is full"})
        files = dict(hub.repositories[name][branch])
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        hub.commit(name, files, branch)
        self.send_reply(
            200, {"commitUrl": f"{hub.url}/{name}/commit/{_compute_sha(files)}", "commitOid": _compute_sha(files)}
        )
