"""A stand-in for a Docker engine: the part of its HTTP API that testcontainers uses, on a Unix socket.

A postgres container is a local server. That of Ryuk, testcontainers' cleaner, is a port that listens.
"""

import json
import os
import re
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingUnixStreamServer
from urllib.parse import parse_qs, urlsplit

from psycopg.sql import SQL

from tests.testbed import LocalServer


class Postgres:
    def __init__(self, request, programs, stack):
        self.bindings = request["HostConfig"]["PortBindings"]
        self.signals = []
        self.server = server = stack.enter_context(LocalServer(programs))
        server.port = int(self.bindings["5432/tcp"][0]["HostPort"])
        server.create()
        password = dict(pair.split("=", 1) for pair in request["Env"])["POSTGRES_PASSWORD"]
        server.sql(SQL("alter role postgres password {}").format(password))
        server.password = password
        server.stop()
        self.settings = dict(word.split("=", 1) for word in request["Cmd"] if word != "-c")
        server.configure(**self.settings)
        self.start, self.remove = server.start, server.destroy

    def kill(self, signal):
        self.signals.append(signal)
        self.server.stop({"SIGINT": "fast", "SIGQUIT": "immediate"}[signal])

    def run(self, command):
        path = f"{self.server.programs}{os.pathsep}{os.defpath}"
        environment = {"PATH": path, "PGPORT": str(self.server.port)}
        return subprocess.run(command, env=environment, capture_output=True).returncode


class Ryuk:
    def __init__(self, stack):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.bindings = {"8080/tcp": [{"HostIp": "127.0.0.1", "HostPort": str(listener.getsockname()[1])}]}
        self.remove = listener.close

    def start(self):
        pass


class Engine(ThreadingUnixStreamServer):
    def __init__(self, path, programs, stack):
        super().__init__(path, Handler)
        self.programs, self.stack = programs, stack
        self.containers, self.exit_codes = [], []
        #: Variables that lead testcontainers here and nowhere else, whatever this machine has set up.
        self.environment = {
            "DOCKER_HOST": f"unix://{path}",
            "DOCKER_CONFIG": os.path.dirname(path),
            "HOME": os.path.dirname(path),
            "TC_HOST": "127.0.0.1",
            "TESTCONTAINERS_CONNECTION_MODE": "docker_host",
        }
        #: Whether images can be had.
        self.has_images = True

    def answer(self, method, path, query, body):
        """Return the status and the JSON of the response."""
        match method, *path:
            case "GET", "version":
                return 200, {"ApiVersion": "1.44"}
            case "GET", "images", *_ if self.has_images:
                return 200, {"Id": "sha256:0"}
            case _, "images", *_:
                return 404, {"message": "No such image"}
            case "POST", "containers", "create":
                is_ryuk = "ryuk" in body["Image"]
                self.containers.append(
                    Ryuk(self.stack) if is_ryuk else Postgres(body, self.programs, self.stack)
                )
                return 201, {"Id": str(len(self.containers) - 1)}
            case "GET", "containers", number, "json":
                network = {"Ports": self.containers[int(number)].bindings}
                return 200, {"Id": number, "State": {"Status": "running"}, "NetworkSettings": network}
            case "POST", "containers", number, "start":
                return 204, self.containers[int(number)].start()
            case "POST", "containers", number, "kill":
                return 204, self.containers[int(number)].kill(*query["signal"])
            case "POST", "containers", _, "wait":
                return 200, {"StatusCode": 0}
            case "DELETE", "containers", number:
                return 204, self.containers[int(number)].remove()
            case "POST", "containers", number, "exec":
                self.exit_codes.append(self.containers[int(number)].run(body["Cmd"]))
                return 201, {"Id": str(len(self.exit_codes) - 1)}
            case "POST", "exec", _, "start":
                return 200, None
            case "GET", "exec", number, "json":
                return 200, {"ExitCode": self.exit_codes[int(number)]}
        return 501, {"message": f"the stand-in has no {method} {path}"}


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        url = urlsplit(self.path)
        path = re.sub(r"^/(v[\d.]+/)?", "", url.path).split("/")
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, answer = self.server.answer(self.command, path, parse_qs(url.query), body)
        self.send_response(status)
        self.end_headers()
        if answer is not None:
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = do_DELETE = respond

    def log_message(self, *args):
        pass


@contextmanager
def docker_engine(programs):
    with ExitStack() as stack:
        # Under /tmp, since a socket's path has to be short.
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        engine = stack.enter_context(Engine(f"{folder}/docker.sock", programs, stack))
        threading.Thread(target=engine.serve_forever, args=[0.05], daemon=True).start()
        stack.callback(engine.shutdown)
        yield engine
