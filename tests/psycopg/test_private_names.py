"""Each of psycopg's private names that the driver uses is checked at import."""

import ast
import functools
import re
from pathlib import Path

import psycopg

from syncpool._session import private_names

from ..helpers import ROOT

PACKAGE = ROOT / "syncpool"
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(PACKAGE.rglob("*.py"))
}
TABLE = "_session/private_names.py"
DRIVER = {name: tree for name, tree in TREES.items() if name.startswith("_session/") and name != TABLE}

#: The modules that psycopg's manual describes, and what it leaves out of them.
DOCUMENTED = re.compile(r"psycopg(\.(abc|adapt|conninfo|errors|pq|pq\.abc|rows|sql|types(\.\w+)?))?")
UNDOCUMENTED = {"PQGen", "error_from_result", "generators", "waiting"}
#: Public, though it starts with an underscore.
OF_NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return bool(re.fullmatch(r"_[a-z]\w*", name))


@functools.cache
def psycopgs_own():
    """Return the private attributes and methods of the installed psycopg's classes."""
    names = set()
    for path in Path(psycopg.__file__).parent.glob("*.py"):
        names.update(re.findall(r"(?:\.|    def )(_[a-z]\w*)", path.read_text(encoding="utf-8")))
    return names - OF_NAMED_TUPLES


def private_imports(tree):
    """Yield the last part of each undocumented name that is imported from psycopg."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.split(".")[0] == "psycopg":
            for alias in node.names:
                if (
                    not DOCUMENTED.fullmatch(node.module)
                    or alias.name in UNDOCUMENTED
                    or alias.name[0] == "_"
                ):
                    yield alias.name
        elif isinstance(node, ast.Import):
            for alias in node.names:
                if alias.name.startswith("psycopg.") and not DOCUMENTED.fullmatch(alias.name):
                    yield alias.name.rpartition(".")[2]


def is_self(node):
    return (isinstance(node, ast.Name) and node.id in ("self", "cls")) or ast.unparse(node) == "super()"


def private_uses(tree):
    """Yield the private names that may be psycopg's: in strings, on other objects, or in its subclasses."""
    for top in tree.body:
        bases = ast.unparse(top.bases) if isinstance(top, ast.ClassDef) else ""
        inherits = re.search(r"psycopg\.|PrepareManager|Statements|PooledConnection|_CursorMixin", bases)
        parts = top.body if isinstance(top, ast.ClassDef) else [top]
        parts = [part for part in parts if "__slots__" not in map(ast.unparse, getattr(part, "targets", ()))]
        for node in (node for part in parts for node in ast.walk(part)):
            if isinstance(node, ast.Attribute) and (inherits or not is_self(node.value)):
                yield node.attr
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value
            elif isinstance(node, ast.FunctionDef) and inherits:
                yield node.name
            elif isinstance(node, ast.keyword) and node.arg:
                yield node.arg


def undocumented_names(tree):
    names = set(private_imports(tree)) | (set(private_uses(tree)) & psycopgs_own())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if (owner in ("waiting", "generators") and owner in names) or (
                owner == "psycopg" and node.attr in UNDOCUMENTED
            ):
                names.add(node.attr)
    return names


def checked_names():
    tables = (private_names.ATTRIBUTES, private_names.USES)
    words = [*private_names.ATTRIBUTES, *private_names.METHODS, private_names.OPTIONAL]
    return set(re.findall(r"\w+", " ".join(words + [names for table in tables for names in table.values()])))


def test_every_private_name_in_use_is_checked():
    used = set().union(*map(undocumented_names, DRIVER.values()))
    assert {"_exec_command", "_maybe_prepare_gen", "Prepare", "wait_poll"} <= used
    assert used - checked_names() == set()


def test_no_private_name_is_checked_that_is_not_in_use():
    used = {name for tree in DRIVER.values() for name in private_uses(tree)}
    assert set(filter(is_private, checked_names())) - used == {"_preparing"}
