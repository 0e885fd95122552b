"""What a loan's own SQL has left on its session, for those who would end the loan without being asked to."""

from __future__ import annotations

from collections.abc import Callable

from .._sql.reader import Change, Effects
from .._sql.settings import PER_TRANSACTION

#: So many statements are kept, to find the settings that their functions may have made.
_MOST_CALLS = 32


class Traces:
    def __init__(self) -> None:
        #: The names that are set for the session, and for the open transaction. "" is one that isn't known.
        self.session_names: set[str] = set()
        self.local_names: set[str] = set()
        #: Those of `session_names` that the open transaction has reset.
        self._resets: set[str] = set()
        #: What else the SQL itself shows, as the reader names it.
        self.leftovers: set[str] = set()
        #: How many more statements have taken an advisory lock than have released one.
        self.locks = 0
        #: Queries that call functions which the pool can't see into.
        self.calls: list[bytes] = []
        #: One of those is there only for its call, and the source of what it calls has yet to be read.
        self.has_unread_call = False
        #: Some SQL, if only a listener's, may have left something.
        self.has_any = False
        #: Once an ORM session has kept the loan for this state: the traces of what it has run since.
        self.since_kept: Traces | None = None

    @property
    def is_certain(self) -> bool:
        """Whether the SQL itself shows state that outlives a transaction."""
        return bool(self.session_names or self.leftovers)

    @property
    def has_every_call(self) -> bool:
        return len(self.calls) < _MOST_CALLS

    @property
    def own_names(self) -> set[str]:
        return (self.session_names - self._resets) | self.local_names

    @property
    def is_empty(self) -> bool:
        return not (self.is_certain or self.local_names or self.calls)

    def note(
        self, sql: bytes, effects: Effects, changes: list[Change], is_renewed: Callable[[], bool]
    ) -> None:
        """Take in a statement that is about to be sent. One that `is_renewed` is run for each loan."""
        self.has_any |= bool(changes or effects.calls or effects.leftovers)
        if since := self.since_kept:
            since.has_any |= bool(effects.is_opaque or effects.leftovers)
            since.has_any |= not all(change.is_local for change in changes)
        self.leftovers.update(effects.leftovers)
        self.locks = max(0, self.locks + ("lock" in effects.leftovers) - effects.unlocks)
        if effects.unlocks and b"advisory_unlock_all" in sql.lower():
            self.locks = 0
        is_call = effects.calls and self.has_every_call and sql not in self.calls
        if not (changes or is_call or (effects.is_opaque and not self.has_unread_call)) or is_renewed():
            return
        if is_call:
            self.calls.append(sql)
        self.has_unread_call |= effects.is_opaque
        for name, is_local, is_reset, _ in changes:
            if is_reset and not is_local:
                self._resets |= self.session_names - {"role"} if name == "all" else {name}
            elif name not in PER_TRANSACTION:
                (self.local_names if is_local else self.session_names).add(name)
                self._resets.discard(name)

    def note_write(self, sql: bytes) -> None:
        """Take in a statement that may write, and so may run stored code."""
        if (since := self.since_kept) and since.has_every_call and sql not in since.calls:
            since.calls.append(sql)

    def note_stored(self, effects: Effects) -> None:
        """Take in stored code, of which any part may have run."""
        self.leftovers.update(effects.leftovers)
        for name, is_local, is_reset, _ in [change.bind(None) for change in effects.changes]:
            if not (is_local or is_reset or name in PER_TRANSACTION):
                self.session_names.add(name)

    def unwound(self) -> None:
        self._resets.clear()

    def transaction_ended(self) -> None:
        self.session_names -= self._resets
        self.local_names.clear()
        self._resets.clear()

    def settings_left(self) -> None:
        """Note that the settings so far are no longer the loan's own."""
        self.session_names.clear()
        self.local_names.clear()
