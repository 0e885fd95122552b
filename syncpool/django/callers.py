"""What the process is doing. Where Django or Celery gives no other sign, this reads the thread's stack."""

from __future__ import annotations

import inspect
import sys
import threading
import traceback
from collections.abc import Collection
from functools import wraps
from pathlib import PurePath
from typing import Any, cast

from django.core.management.base import BaseCommand
from django.http import HttpRequest

_CELERY_HOOKS = ("on_task_prerun", "on_task_postrun", "on_worker_process_init")
#: The thread of each command that is running.
_running: list[int] = []


def is_management_command() -> bool:
    """Return whether the process is running a command, under ``manage.py`` or ``call_command()``."""
    program = PurePath(sys.argv[0] if sys.argv else "")
    if (
        _running
        or program.stem in ("manage", "django-admin")
        or program.parts[-2:] == ("django", "__main__.py")
    ):
        return True
    return _was_loaded_by_command and _is_inside("django.core.management", ("execute", "call_command"))


def is_running_command() -> bool:
    """Return whether this very thread is running a command."""
    return threading.get_ident() in _running


def is_celery_cleanup() -> bool:
    """Return whether this is Celery's cleanup around a task, or in a worker that it has just forked."""
    return _is_inside("celery.fixups.django", _CELERY_HOOKS)


def request_in_progress() -> HttpRequest | None:
    """Return the request that this thread is serving."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        for value in frame.f_locals.values() if frame.f_code.co_name != "<module>" else ():
            if issubclass(type(value), HttpRequest):  # isinstance() would evaluate a lazy object
                return cast(HttpRequest, value)
    # An async view's request is on another thread's stack.
    return HttpRequest() if _is_inside("asgiref.sync", ("thread_handler",)) else None


def _is_inside(module: str, functions: Collection[str]) -> bool:
    return any(
        frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def _noting(execute: Any) -> Any:
    @wraps(execute)
    def run(command: BaseCommand, /, *args: Any, **options: Any) -> Any:
        _running.append(thread := threading.get_ident())
        try:
            return execute(command, *args, **options)
        finally:
            _running.remove(thread)

    return run


BaseCommand.execute = _noting(BaseCommand.execute)  # type: ignore[method-assign]
#: That command has begun without the wrapper.
_was_loaded_by_command = _is_inside("django.core.management", ("execute", "call_command"))
