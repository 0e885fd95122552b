"""A server in a Docker container, for machines that have an engine and no PostgreSQL."""

from __future__ import annotations

import time

import psycopg
from docker.errors import DockerException
from testcontainers.community.postgres import PostgresContainer

from .programs import Unavailable
from .server import SETTINGS, Server

IMAGE = "postgres:18"


class ContainerServer(Server):
    def __init__(self) -> None:
        super().__init__()
        try:
            self._container = PostgresContainer(
                IMAGE, username="postgres", password=self.password, dbname="postgres", driver=None
            )
        except DockerException as error:
            raise Unavailable("no Docker engine answers") from error

    def create(self) -> None:
        # A fixed port, since Docker would choose a new one at each restart. `with_bind_ports` takes no
        # address and would publish it on every interface, so the pair goes straight to the Docker client.
        self._container.ports = {"5432": (self.host, self.port)}
        self._container.with_command(" ".join(f"-c {name}={value}" for name, value in SETTINGS.items()))
        try:
            self._container.start()
        except DockerException as error:
            raise Unavailable(f"Docker could not run {IMAGE}. Install PostgreSQL instead: {error}") from error
        self._await_login()  # testcontainers has only tried from inside the container

    def start(self) -> None:
        self._container.get_wrapped_container().start()
        self._await_login()

    def _await_login(self) -> None:
        deadline = time.monotonic() + 60
        while True:
            try:
                self.sql("select 1")
                return
            except psycopg.OperationalError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def stop(self, mode: str = "fast") -> None:
        container = self._container.get_wrapped_container()
        container.kill("SIGINT" if mode == "fast" else "SIGQUIT")
        container.wait()

    def destroy(self) -> None:
        self._container.stop()
