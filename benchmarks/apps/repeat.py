"""Makes the chosen request again and again inside this process: ``repeat COUNT [PROFILE_ORDER]``."""

from __future__ import annotations

import cProfile
import gc
import importlib
import pstats
import sys
from collections.abc import Callable
from contextlib import ExitStack
from wsgiref.util import setup_testing_defaults

from .choice import SOURCE, URL, WORK

#: Enough for each connection to have prepared its statements.
WARM_UP = 40


def _request(stack: ExitStack) -> Callable[[], object]:
    if WORK == "orm":
        from ..orm import reader

        return reader(SOURCE, URL, stack)
    app = importlib.import_module(f"benchmarks.apps.{WORK.partition('-')[0]}_app").app
    environ = {"PATH_INFO": "/items/7", "SCRIPT_NAME": ""}
    setup_testing_defaults(environ)

    def request() -> None:
        response = app(dict(environ), lambda status, headers: None)
        body = b"".join(response)
        response.close()
        if b"item 7" not in body:
            raise RuntimeError(f"the view gave a wrong answer: {body!r}")

    return request


def main(count: int, order: str | None = None) -> None:
    with ExitStack() as stack:
        request = _request(stack)
        for _ in range(WARM_UP):
            request()
        gc.freeze()  # or a full collection of the imported modules could fall in one run and not the other
        profile = cProfile.Profile()
        if order:
            profile.enable()
        for _ in range(count):
            request()
        if order:
            pstats.Stats(profile).sort_stats(order).print_stats(80)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
