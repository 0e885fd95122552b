"""The package keeps its shape: what lies where, and which way imports point."""

import ast
import graphlib
from importlib.util import resolve_name

from syncpool._pool.state import PoolState

from .helpers import ROOT, run_python

PACKAGE = ROOT / "syncpool"
INTEGRATIONS = {"__main__", "cli", "compat", "django", "flask", "opentelemetry", "prometheus", "sqlalchemy"}
#: From the bottom up. A module may import from its own layer and those below.
LAYERS = [
    {"errors", "events", "metrics"},
    {"_config"},
    {"_runtime", "_sql"},
    {"_session"},
    {"_connect"},
    {"_pool"},
    {"_sizing", "_jobs"},
    {"pool"},
    {"_failover"},
    {"_routing"},
    {"__init__"},
    {"_telemetry", "_web"},
    INTEGRATIONS,
]
RANK = {name: rank for rank, layer in enumerate(LAYERS) for name in layer}
FILES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in sorted(PACKAGE.rglob("*.py"))
}


def top(module):
    return module.partition(".")[0]


def imports(module):
    """Return the package's modules that this one imports, anywhere in it, also for type checking."""
    package = f"syncpool.{module}".rpartition(".")[0]
    names = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            names |= {f"{base}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
    found = set()
    for name in names:
        root, *parts = name.split(".")
        tries = (
            ".".join([*parts[:n], *end]) for n in range(len(parts), -1, -1) for end in ([], ["__init__"])
        )
        if root == "syncpool":
            found.add(next(each for each in tries if each in FILES))
    # The root names the integrations for type checkers, and imports each only when a user asks for it.
    return {
        name for name in found if name != module and not (module == "__init__" and top(name) in INTEGRATIONS)
    }


def test_imports_point_down():
    upwards = [(a, b) for a in FILES for b in imports(a) if RANK[top(b)] > RANK[top(a)]]
    assert upwards == []


def test_imports_make_no_circle():
    graphlib.TopologicalSorter({module: imports(module) for module in FILES}).prepare()


def attributes(module):
    return [
        node for node in ast.walk(ast.parse(FILES[module].read_text())) if isinstance(node, ast.Attribute)
    ]


def test_one_module_takes_the_pools_lock():
    """The lock is private to `PoolState`, and no other class reaches for it."""
    assert {name for name in vars(PoolState(1, 1, None)) if "lock" in name} == {"_lock"}
    takers = [
        module
        for module in FILES
        for node in attributes(module)
        if node.attr == "_lock" and ast.unparse(node.value) != "self"
    ]
    assert takers == []


def test_importing_the_package_pulls_in_no_extra():
    program = """
        import sys, psycopg
        before = set(sys.modules)
        import syncpool
        print(*{name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names)
    """
    assert run_python(program).split() == ["syncpool"]
