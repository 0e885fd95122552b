"""A relay in front of a server, which can be slow, freeze, hang up, and count what crosses it."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

_Value = TypeVar("_Value")
#: A host and port, or the path of a Unix socket.
Address = tuple[str, int] | str
#: Data with the time at which it came, and None at the end.
_Arrivals = asyncio.Queue[tuple[float, bytes] | None]


class Link:
    """One client's connection through the relay."""

    def __init__(self, client: asyncio.StreamWriter) -> None:
        self.client = client
        self.server: asyncio.StreamWriter | None = None
        self.opened = time.monotonic()
        self.flowing = asyncio.Event()
        self.answered = True
        self.round_trips = 0
        #: Nothing more reaches the client, and the link drops as soon as the server next speaks.
        self.doomed = False

    def drop(self) -> None:
        for writer in (self.client, self.server):
            if writer is not None:
                writer.transport.abort()
        self.flowing.set()


class Relay:
    """It acknowledges packets even when frozen, so it tests deadlines and not keepalives."""

    def __init__(self, upstream: Address, listen: Address = ("127.0.0.1", 0), delay: float = 0.0) -> None:
        self.upstream = upstream
        #: Seconds added to each round trip.
        self.delay = delay
        #: Accept new clients, and never answer them.
        self.hang_new = False
        #: Once a client sends these bytes, the server gets them and the client loses the link.
        self.drop_after: bytes | None = None
        #: An answer that holds these bytes arrives in two parts, and stops for a moment just before them.
        self.pause_at: bytes | None = None
        #: Times that a client has spoken, having been answered since it last did.
        self.round_trips = 0
        self.sent = bytearray()
        self.recording = False
        self.links: list[Link] = []
        self._loop = asyncio.SelectorEventLoop()  # the default loop on Windows has no `remove_reader`
        self._thread = threading.Thread(target=self._loop.run_forever, name="relay", daemon=True)
        self._thread.start()
        if isinstance(listen, str):
            self._listener = self._await(asyncio.start_unix_server(self._serve, listen))
            self.port = 0
        else:
            self._listener = self._await(asyncio.start_server(self._serve, *listen, backlog=1000))
            self.port = self._listener.sockets[0].getsockname()[1]

    def __enter__(self) -> Relay:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._await(self._shut_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def freeze(self) -> None:
        """Stop passing data on the links that exist now."""
        self._for_each_link(lambda link: link.flowing.clear())

    def thaw(self) -> None:
        self._for_each_link(lambda link: link.flowing.set())

    def drop(self) -> None:
        self._for_each_link(Link.drop)

    def _for_each_link(self, action: Callable[[Link], None]) -> None:
        async def run() -> None:
            for link in self.links:
                action(link)
            await asyncio.sleep(0)  # lets aborted transports close their sockets

        self._await(run())

    def _await(self, coroutine: Coroutine[Any, Any, _Value]) -> _Value:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _shut_down(self) -> None:
        for sock in self._listener.sockets:  # closing it now would orphan a client that is being accepted
            self._loop.remove_reader(sock.fileno())
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for link in self.links:
                link.drop()
            await asyncio.wait(tasks, timeout=0.05)
        self._listener.close()
        await asyncio.sleep(0)

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        link = Link(to_client)
        self.links.append(link)
        if not self.hang_new:
            link.flowing.set()
        try:
            with suppress(OSError):
                await link.flowing.wait()
                if isinstance(self.upstream, str):
                    from_server, link.server = await asyncio.open_unix_connection(self.upstream)
                else:
                    from_server, link.server = await asyncio.open_connection(*self.upstream)
                await asyncio.gather(
                    self._pump(link, from_client, link.server), self._pump(link, from_server, to_client)
                )
        finally:
            link.drop()

    async def _pump(self, link: Link, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        upstream = sink is link.server
        # Reading ahead lets the delays of answers that follow one another overlap, as on a real link.
        arrivals: _Arrivals = asyncio.Queue(maxsize=8)
        reader = asyncio.create_task(_read_ahead(source, arrivals))
        with suppress(OSError):
            while arrival := await arrivals.get():
                came, data = arrival
                await link.flowing.wait()
                if upstream:
                    self._note_request(link, data)
                elif link.doomed:
                    break
                else:
                    # Only answers are delayed, so what a client sends without waiting counts as one trip.
                    if (left := came + self.delay - time.monotonic()) > 0:
                        await asyncio.sleep(left)
                    link.answered = True
                    if self.pause_at and (at := data.find(self.pause_at)) >= 0:
                        sink.write(data[:at])
                        data = data[at:]
                        await asyncio.sleep(0.2)
                if sink.is_closing():
                    break
                sink.write(data)
                await sink.drain()
            await link.flowing.wait()
        reader.cancel()
        sink.close()

    def _note_request(self, link: Link, data: bytes) -> None:
        self.round_trips += link.answered
        link.round_trips += link.answered
        link.answered = False
        if self.recording:
            self.sent += data
        if self.drop_after is not None and self.drop_after in data:
            self.drop_after = None
            link.doomed = True


async def _read_ahead(source: asyncio.StreamReader, arrivals: _Arrivals) -> None:
    with suppress(OSError):
        while data := await source.read(1 << 16):
            await arrivals.put((time.monotonic(), data))
    await arrivals.put(None)
