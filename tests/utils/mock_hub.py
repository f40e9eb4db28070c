"""A Hugging Face Hub on loopback, with the endpoints that downloads use."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
TAG = "v1"
TAGGED_COMMIT = "decade" + "0" * 34  # has the same files
REPOSITORY = "owner/model"


class MockHub(ThreadingHTTPServer):
    """Hosts `files` (name to bytes) as REPOSITORY."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.file_error = None  # (status, X-Error-Code, X-Error-Message) for every file request
        self.is_online = True
        self.num_requests = 0
        self.downloaded_names = []


class _Handler(BaseHTTPRequestHandler):
    @property
    def commit(self):
        return TAGGED_COMMIT if {TAG, TAGGED_COMMIT} & set(urlsplit(self.path).path.split("/")) else COMMIT

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.num_requests += 1
        if not hub.is_online:
            return  # closes the connection with no response
        if f"/{REPOSITORY}/" not in path + "/":
            self.send_hub_error(404, "RepoNotFound", "Repository not found")
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for name, content in hub.files.items()
            ]
            self.send_content(200, json.dumps(tree).encode(), {})
        elif path.startswith("/api/"):
            self.send_content(200, json.dumps({"id": REPOSITORY, "sha": self.commit}).encode(), {})
        else:
            self.send_file(path.split("/", 5)[5])

    do_HEAD = do_GET

    def send_file(self, name):
        hub = self.server
        if hub.file_error or name not in hub.files:
            self.send_hub_error(*hub.file_error or (404, "EntryNotFound", "Entry not found"))
            return
        if self.command == "GET":
            hub.downloaded_names.append(name)
        self.send_content(200, hub.files[name], {"ETag": hashlib.sha1(hub.files[name]).hexdigest()})

    def send_hub_error(self, status, code, message):
        self.send_content(status, b"", {"X-Error-Code": code, "X-Error-Message": message})

    def send_content(self, status, content, headers):
        self.send_response(status)
        for key, value in (headers | {"X-Repo-Commit": self.commit, "Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
