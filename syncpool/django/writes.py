"""Notices when a thread may have written to a primary that has replicas."""

from __future__ import annotations

from typing import Any

from django.db.backends import utils
from django.db.backends.postgresql import base

from .._sql.reader import read


def may_write(sql: object) -> bool:
    """Return whether a statement may write. A wrong yes costs a cookie, and a wrong no a stale read."""
    return not isinstance(sql, str) or (effects := read(sql)).writes or effects.commits


class Cursor(utils.CursorWrapper):
    def __getattr__(self, name: str) -> Any:
        if name in ("copy", "stream", "connection"):
            self.db._write_tracker.note_write()
        return super().__getattr__(name)

    def execute(self, sql: Any, params: Any = None) -> Any:
        tracker = self.db._write_tracker
        if not tracker.is_outdated and may_write(sql):
            tracker.note_write()
        return super().execute(sql, params)

    def executemany(self, sql: Any, param_list: Any) -> Any:
        self.db._write_tracker.note_write()
        return super().executemany(sql, param_list)

    def callproc(self, *args: Any, **kwargs: Any) -> Any:
        self.db._write_tracker.note_write()
        return super().callproc(*args, **kwargs)


class DebugCursor(Cursor, base.CursorDebugWrapper):
    def copy(self, *args: Any, **kwargs: Any) -> Any:
        self.db._write_tracker.note_write()
        return super().copy(*args, **kwargs)
