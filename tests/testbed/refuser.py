"""A stand-in for a hosted proxy, which answers every login with an error."""

from __future__ import annotations

import socketserver
import struct
import threading


class Refuser(socketserver.ThreadingTCPServer):
    """Speaks the start of PostgreSQL's protocol, without TLS. The text and the code may be changed."""

    daemon_threads = True

    def __init__(self, text: str, sqlstate: str = "XX000") -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.text, self.sqlstate = text, sqlstate
        self.port = self.server_address[1]
        self.logins: list[bytes] = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    server: Refuser

    def handle(self) -> None:
        (length,) = struct.unpack("!i", self.rfile.read(4))
        self.server.logins.append(self.rfile.read(length - 4))
        fields = f"SFATAL\0VFATAL\0C{self.server.sqlstate}\0M{self.server.text}\0\0".encode()
        self.wfile.write(b"E" + struct.pack("!i", len(fields) + 4) + fields)
