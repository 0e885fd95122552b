"""Integrations touch no private field of a pool or a connection, and `help()` explains them."""

import ast
import inspect
from importlib.util import resolve_name

import pytest

from syncpool import flask, opentelemetry, prometheus, sqlalchemy
from syncpool.django import base, middleware, routing

from ..helpers import ROOT

INTEGRATIONS = ("cli", "compat", "django", "flask", "opentelemetry", "prometheus", "sqlalchemy")
SHARED = ("_telemetry", "_web")
#: Each private name that is used on anything but `self`. None is a pool's, a connection's or psycopg's.
PRIVATE_USES = {
    "django": {
        # The backend's own, on another alias's wrapper.
        *(
            f"{wrapper}.{name}"
            for wrapper in (
                "other",
                "primary",
                "replica",
                "wrapper",
                "self._primary()",
                "_wrapper(alias)",
            )
            for name in ("_is_behind", "_is_busy", "_replica_of", "_lacks_block", "_last_write")
        ),
        *(f"primary.{name}" for name in ("_entry_for", "_final_params")),
        *(f"wrapper.{name}" for name in ("_check_engine", "_is_pooled", "_set_up")),
        "copy(wrapper)._final_params",
        "self._primary()._present_entry",
        "vars(self)",
        # Django's, or an engine's.
        "vars(base)",
        "vars(value)",
        "instance._state",
        "sys._getframe",
        "wrapper._thread_ident",
        "vars(frozen)",
    },
    "flask": {
        "other._prefix",
        *(f"{proxy}._get_current_object" for proxy in ("current_app", "g", "request")),
        "g._syncpool_handled",
        "vars(_g())",
        "vars(asked)",
    },
    "prometheus": {"registry._collector_to_names"},
}


def nodes(name):
    """Yield each syntax node of a module or a package, with the package that its imports are relative to."""
    home = ROOT / "syncpool" / name
    for path in home.rglob("*.py") if home.is_dir() else [home.with_suffix(".py")]:
        package = ".".join(path.parent.relative_to(ROOT).parts)
        yield from ((package, node) for node in ast.walk(ast.parse(path.read_text())))


def imports(name):
    for package, node in nodes(name):
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def is_private(name):
    return name == "__dict__" or (name.startswith("_") and not name.endswith("__"))


def private_uses(name):
    for _, node in nodes(name):
        match node:
            case ast.Call(func=ast.Name(id="vars")):
                yield ast.unparse(node)
            case (
                ast.Attribute(value=owner, attr=attribute)
                | ast.Call(
                    func=ast.Name(id="getattr" | "setattr" | "hasattr" | "delattr"),
                    args=[owner, ast.Constant(value=attribute), *_],
                )
            ) if is_private(attribute) and ast.unparse(owner) not in ("self", "cls", "super()"):
                yield f"{ast.unparse(owner)}.{attribute}"


@pytest.mark.parametrize("name", [*INTEGRATIONS, *SHARED])
def test_no_private_name_of_a_pool_a_connection_or_psycopg_is_used(name):
    assert set(private_uses(name)) - PRIVATE_USES.get(name, set()) == set()
    assert [parts for parts in imports(name) if parts[0] == "psycopg" and any(map(is_private, parts))] == []


@pytest.mark.parametrize("name", [*INTEGRATIONS, *SHARED])
def test_threads_fork_hooks_and_file_locks_are_left_to_the_runtime(name):
    used = {part for parts in imports(name) for part in parts}
    used |= {node.attr for _, node in nodes(name) if isinstance(node, ast.Attribute)}
    assert used & {"fcntl", "msvcrt", "register_at_fork", "Thread"} == set()


@pytest.mark.parametrize(
    "public",
    [
        flask.SyncPool,
        *(member for name, member in vars(flask.SyncPool).items() if not name.startswith("_")),
        base.DatabaseWrapper,
        base.DatabaseWrapper.pool,
        base.DatabaseWrapper.router,
        base.DatabaseWrapper.close_pool,
        base.DatabaseWrapper.use_settings,
        routing.ReplicaRouter,
        middleware.release_connections,
        opentelemetry.export,
        prometheus.export,
        sqlalchemy.create_engine,
        sqlalchemy.engine_options,
    ],
    ids=lambda public: getattr(public, "fget", public).__qualname__,
)
def test_help_explains_each_parameter(public):
    names = inspect.signature(getattr(public, "fget", public)).parameters.keys() - {"self"}
    assert public.__doc__
    assert [name for name in names if f":param {name}:" not in public.__doc__] == []
