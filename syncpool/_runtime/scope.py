"""The record of a request, a job or a ``with`` block, which every loan inside it reads.

A *family* is any object that stands for one database: a pool, a router's pools, or a Django alias.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

from .clock import Clock

_numbers = itertools.count()
#: Stands for a value that depends on the thread or the task. No setting can hold this character.
AMBIGUOUS = "\0"


class Layer(NamedTuple):
    """The settings of one call of `use_settings`. Of two that have the same name, the later prevails."""

    number: int
    family: object
    settings: dict[str, str]
    #: It is from a `Call`, which may have been made on any thread or task.
    is_call: bool = False

    def hides(self, other: Layer) -> bool:
        """Return whether this layer leaves nothing of the other in force."""
        is_later = self.number > other.number and self.family == other.family
        return is_later and other.settings.keys() <= self.settings.keys()

    def disputes(self, others: list[Layer]) -> dict[str, str]:
        """Return AMBIGUOUS under each name to which one of the others gives another value."""
        theirs = [item for other in others if other.family == self.family for item in other.settings.items()]
        return {name: AMBIGUOUS for name, value in theirs if self.settings.get(name, value) != value}


class Guard(NamedTuple):
    """A job's lock, without which nothing may be committed."""

    family: object
    #: SQL that asks whether the lock is held.
    question: bytes
    #: Returns the error for a lock that is lost, or None. It may be given the answer to `question`.
    failure: Callable[..., Any]


class Write:
    """The last write that reads have to show."""

    def __init__(self, token: str | None = None, conn: object = None) -> None:
        #: Its position. For a write of the scope's own, that is asked for only when someone needs it.
        self.token = token
        #: The connection that committed it, unless it is an earlier request's.
        self.conn = None if conn is None else weakref.ref(conn)
        self.at = Clock.now()


class Scope:
    """A block. Its `unit` is the request or job that it is part of, or else the outermost block."""

    #: Some scope of this process has had settings, or lost some. Until then no statement need look for them.
    has_any_settings = False
    #: Likewise for `guards`, and commits.
    has_any_guards = False

    is_request = is_over = has_committed = False
    #: A request context that a job or another request has made, as part of its own work.
    is_nested = False
    #: The number of the last rollback of the transaction that its threads share. See `known_rollback`.
    rollback = 0
    #: What made the scope, and what the context variable held until then.
    opener: object = None
    previous: Scope | None = None
    # The rest are read only on a unit.
    #: What errors and logs show of its loans, and what `label_limits` is matched against, if that differs.
    label: str | None = None
    path: str | None = None
    #: The response is a stream that has yet to begin, so the framework's clean-up is not the end.
    awaits_stream = False
    #: In Flask: the response is a stream, whether or not that has begun.
    has_stream = False

    #: Responses that a block's function has returned, each with the scope in which it is to stream.
    streams: tuple[tuple[object, Scope], ...] = ()
    #: On such a block: its settings, and those of the blocks around it.
    for_stream: Sequence[Layer] = ()

    guards: tuple[Guard, ...] = ()
    #: On the scope of `run()`: the loans that may have written in the present attempt.
    writers: set[Any] | None = None

    def __init__(self, outer: Scope | None, *, is_unit: bool = False) -> None:
        self.outer = outer
        self._unit: Scope | None = None if is_unit or outer is None else outer.unit
        self.layers: list[Layer] = []
        #: By family and name: the value of each `Call` on this scope, or AMBIGUOUS if it has had another.
        self.given: dict[tuple[object, str], str] = {}
        self.writes: dict[object, Write] = {}
        #: By family: why no more loans may be made, since one has lost what the application counts on.
        self.losses: dict[object, str] = {}
        #: The connections that have been lent under its label.
        self.loans: list[weakref.ref[Any]] = []
        self.finishers: list[Callable[[], object]] = []

    @classmethod
    def for_request(cls, outer: Scope | None) -> Scope:
        """Return the scope of a new request, which takes nothing from another that is still open."""
        scope = cls(None if outer is None or outer.unit.is_request else outer, is_unit=True)
        scope.is_request = True
        return scope

    @property
    def unit(self) -> Scope:
        return self._unit or self

    def chain(self) -> Iterator[Scope]:
        """Return this scope and those around it, from the inside out."""
        scopes = [self]
        while (outer := scopes[-1].outer) is not None:
            scopes.append(outer)
        return iter(scopes)

    def settings_for(self, family: object, *, is_handed_on: bool = False) -> dict[str, str]:
        """Return the settings of the running code. Another context's `Call` overrides none of its own.

        If a connection `is_handed_on`, they are for its origin, where a scope that has ended doesn't count.
        """
        layers: list[Layer] = []
        calls, own = () if is_handed_on else own_calls.get(), set[str]()
        for scope in self.chain():
            found = [call.layer for call in calls if call.scope() is scope and call.layer.family == family]
            for layer in found:
                own.update(layer.settings)
            # This is a copy, since other threads may be adding to them.
            for layer in () if is_handed_on and scope.is_over else scope.layers.copy():
                if layer.family != family:
                    continue
                if not layer.is_call:
                    found.append(layer)
                elif is_handed_on:
                    given = {name: scope.given[family, name] for name in layer.settings}
                    earlier = [inner for inner in layers if inner.number < layer.number]
                    found.append(layer._replace(settings=given | layer.disputes(earlier)))
                elif rest := {name: value for name, value in layer.settings.items() if name not in own}:
                    found.append(layer._replace(settings=rest))
            for layer in found:
                own.update(layer.settings)
            layers += found
        if len(layers) == 1:
            return layers[0].settings
        layers.sort(key=lambda layer: layer.number)
        return {name: value for layer in layers for name, value in layer.settings.items()}

    def use(self, family: object, settings: dict[str, str]) -> None:
        """Apply settings until this scope ends, in place of any that are in force under their names."""
        Scope.has_any_settings = True
        self.layers.append(Layer(next(_numbers), family, settings))

    def guard(self, family: object, question: bytes, failure: Callable[..., Any]) -> None:
        """Have each commit inside this scope make sure of a lock that has just been taken."""
        Scope.has_any_guards = True
        self.guards += (Guard(family, question, failure),)
        # A replica has to show what the lock's last holder wrote. A request's own write still sets a cookie.
        write, earlier = Write(), self.unit.writes.get(family)
        write.conn = earlier.conn if earlier else None
        self.unit.writes[family] = write

    def scope_of_stream(self, *parts: object) -> Scope:
        """Return the scope in which this request's response is to stream, by the first part that has one."""
        found = [scope for part in parts for result, scope in self.streams if result is part]
        return (found[0] if found else self).with_open_blocks()

    def with_open_blocks(self) -> Scope:
        """Return this scope, together with any block that a generator has left open inside it.

        Such blocks end out of turn, which takes their settings away. So those in `for_stream` are put back.
        """
        if (inner := variable.get()) is None or inner is self or self not in inner.chain():
            return self
        both = Scope(inner)
        both.layers, both.previous, both.is_over = [*self.for_stream], inner, True
        return both

    def note_commit(self, family: object, conn: object) -> None:
        """Record that a write has been committed, or may have been."""
        write = Write(conn=conn)
        for scope in self.chain():
            scope.has_committed, scope.unit.writes[family] = True, write

    def open(self, opener: object = None) -> None:
        """Make this the current scope."""
        self.opener, self.previous = opener, variable.get()
        variable.set(self)

    def leave(self) -> None:
        """Stop being current, along with any block that has been left open inside."""
        variable.set(self.previous)

    def close(self) -> None:
        """End a scope that `open` has made current."""
        if variable.get() is self:
            self.leave()
        else:  # a generator's block has ended inside a later one, which still leads to it
            self.layers, self.guards = [], ()
        self.finish()

    def finish(self) -> None:
        """End the scope. A thread that has a copy of its context keeps its settings."""
        self.is_over, self.streams = True, ()
        while self.finishers:
            self.finishers.pop()()


class Call:
    """Settings for the rest of a request or job, which its threads and tasks may each give at the same time.

    They apply at once in the caller's context, and in later copies of that. After `share` they apply in the
    scope's other contexts too, under each name that those haven't set for themselves.
    """

    def __init__(self, scope: Scope, family: object, settings: dict[str, str]) -> None:
        Scope.has_any_settings = True
        #: A thread's context outlasts its requests.
        self.scope: Callable[[], Scope | None] = weakref.ref(scope)
        self.layer = Layer(next(_numbers), family, settings, is_call=True)
        # A thread may outlast its request too.
        live = [c for c in own_calls.get() if (s := c.scope()) and (not s.is_over or s in scope.chain())]
        own_calls.set((*live, self))

    def withdraw(self) -> None:
        self.scope = lambda: None

    def share(self) -> None:
        """Make the settings last. Those that they hide are dropped, or a loop would pile them up."""
        if (scope := self.scope()) is None:
            return
        disputed = self.layer.disputes([each for around in scope.chain() for each in around.layers.copy()])
        for name, value in self.layer.settings.items():
            key = self.layer.family, name
            if scope.given.setdefault(key, value) != value or name in disputed:  # atomic, if two calls race
                scope.given[key] = AMBIGUOUS
        scope.layers.append(self.layer)  # only now may another thread see it
        for other in filter(self.layer.hides, scope.layers.copy()):
            with suppress(ValueError):  # another thread has dropped it
                scope.layers.remove(other)
        if self in (calls := own_calls.get()):
            own_calls.set(tuple(c for c in calls if not (c.scope() is scope and self.layer.hides(c.layer))))


#: The calls that the running context has made, or had when it was copied.
own_calls: ContextVar[tuple[Call, ...]] = ContextVar("syncpool.calls", default=())
#: The last rollback that the running context knows of. A copy that was made earlier doesn't.
known_rollback = ContextVar("syncpool.rollback", default=0)
variable: ContextVar[Scope | None] = ContextVar("syncpool.scope", default=None)
#: Set by a framework that keeps its requests' scopes by itself. It is given what `variable` holds.
finders: list[Callable[[Scope | None], Scope | None]] = []


def refuse_if_undone(rollback: int) -> None:
    """Raise on a thread whose earlier work has been rolled back. It must not commit the rest."""
    if known_rollback.get() < rollback:
        raise RuntimeError(
            "this request has failed, and the transaction that this thread shared has been rolled back. "
            "For a transaction of its own, use `with app.app_context():`. A thread that an error handler "
            "starts needs a copy of that handler's context."
        )


def current_scope() -> Scope | None:
    return finders[0](variable.get()) if finders else variable.get()
