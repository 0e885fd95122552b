"""One pool across processes: whether it is open, and which `LocalPool` a call belongs to."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Literal

from .._config import options as checked
from .._config.options import Options
from .._runtime.fork import PerProcess
from .._session.connection import PooledConnection
from .._session.session import detach_inherited
from ..errors import PoolClosed
from .checkout import POOL_DEFAULT, CallSite, CheckoutOptions
from .context import first_match
from .local import LocalPool
from .refusals import pool_closed
from .reporter import Reporter
from .sandbox import Sandbox


class PoolHandle:
    """Locks and threads are made on first use in each process, so a fork inherits none that matter."""

    def __init__(
        self,
        options: Options,
        reporter: Reporter,
        make_local: Callable[[], LocalPool],
        errors: Mapping[type, type[Exception]],
    ) -> None:
        self.options = options
        self.reporter = reporter
        self.status: Literal["unopened", "open", "closed"] = "unopened"
        #: The options of a checkout that is given no arguments. None if each has to record its stack.
        self.defaults = (
            None
            if options.leak_stacks
            else CheckoutOptions(options.timeout, options.leak_threshold, pool=options)
        )
        self._make_local = make_local
        #: For any of the pool's errors, a subclass to raise in its place.
        self._errors = errors
        self._locals: PerProcess[LocalPool] = PerProcess()
        self._last_used: LocalPool | None = None
        #: Lends in the pool's place, during a test.
        self.sandbox: Sandbox | None = None

    def allow_use(self) -> None:
        if self.status == "unopened":
            self.status = "open"

    def refuse_use(self) -> None:
        self.status = "closed"

    def close(self, grace: float | None) -> None:
        self.refuse_use()
        if local := self.existing():
            local.maintenance.shut_down(grace)

    def existing(self) -> LocalPool | None:
        """Return this process's pool, or None if it has not been used here."""
        return self._locals.get()

    def acquire(self, pool: object, options: CheckoutOptions, site: CallSite) -> PooledConnection:
        """Lend a connection in this process. `pool` is the public object that it is to belong to."""
        if self.sandbox is not None:
            return self.sandbox.acquire(pool, options, site)
        local = self._last_used
        if local is None or self.status != "open" or not local.is_current_process():
            local = self._last_used = self.local()
        try:
            return local.acquire(pool, options, site)
        except Exception as error:
            self._reclassify(error)
            raise

    def wait(self, timeout: float) -> None:
        try:
            self.local().maintenance.wait_until_ready(timeout)
        except Exception as error:
            self._reclassify(error)
            raise

    def local(self) -> LocalPool:
        """Return this process's pool, which is made if need be. Raises `PoolClosed` unless it is open."""
        local = self._locals.get()
        if local is None and self.status == "open":
            detach_inherited()
            local = self._locals.setdefault(self._make_local())
            local.state.resize(self.options.sizes)  # either resize() has seen it, or this sees the new sizes
        # Looked at afterwards: either close() has seen the new pool, or this sees that close() was called.
        if self.status == "open" and local is not None:
            return local
        if self.status != "closed":
            raise self._reclassify(
                PoolClosed(f"pool {self.reporter.name!r} was made with open=False: call open() first")
            )
        if local is not None:
            local.state.close()
        raise self._reclassify(pool_closed(self.reporter.name))

    def _reclassify(self, error: Exception) -> Exception:
        """Give an error the class that this pool raises. It keeps its identity, cause and traceback."""
        if subclass := self._errors.get(type(error)):
            error.__class__ = subclass
        return error

    def checkout_options(
        self,
        caller: FrameType,
        timeout: object = None,
        settings: object = None,
        label: object = None,
        leak_threshold: object = POOL_DEFAULT,
    ) -> CheckoutOptions:
        """Check what a caller has passed, and fill in the rest from the pool's options."""
        options = self.options
        if self.defaults and timeout is settings is label is None and leak_threshold is POOL_DEFAULT:
            return self.defaults
        label = None if label is None else checked.short_text("label", label)
        return CheckoutOptions(
            options.timeout if timeout is None else checked.seconds("timeout", timeout),
            options.leak_threshold
            if leak_threshold is POOL_DEFAULT
            else checked.seconds_or_never("leak_threshold", leak_threshold, zero=False),
            None if settings is None else checked.session_settings(settings),
            label,
            traceback.StackSummary.extract(traceback.walk_stack(caller), lookup_lines=False)
            if options.leak_stacks
            else None,
            first_match(label, options.label_limits) if options.label_limits and label is not None else None,
            pool=options,
        )
