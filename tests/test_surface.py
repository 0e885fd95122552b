"""The public surface is pinned in surface.txt. Lines may be added to it, and never changed or removed."""

import enum
import importlib
import inspect

import syncpool
from syncpool._telemetry.catalog import DISTRIBUTIONS, MEASURES
from syncpool.cli.commands import syncpool as command_line
from syncpool.django import middleware, routing
from syncpool.opentelemetry import _ATTRIBUTES, _FORMER_NAMES, _POOL

from .helpers import ROOT

MODULES = [
    "syncpool",
    *(f"syncpool.{name}" for name in ("compat", "flask", "opentelemetry", "prometheus", "sqlalchemy")),
]


def parameters(name, function):
    """One line for each, with its place if it can be passed by position, and its default if that is plain."""
    for place, each in enumerate(
        p for p in inspect.signature(function).parameters.values() if p.name != "self"
    ):
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL):
            where = "" if each.kind is each.KEYWORD_ONLY else f"{place}: "
            is_plain = isinstance(each.default, (type(None), bool, int, float, str))
            yield f"{name}({where}{each.name}{f'={each.default!r}' if is_plain else ''})"


def members(name, value):
    yield name
    if inspect.isfunction(value) or inspect.ismethod(value):
        yield from parameters(name, value)
    elif isinstance(value, enum.EnumMeta):
        yield from (f"{name}.{member.name}={member.value!r}" for member in value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name} < {value.__base__.__name__}"
    elif inspect.isclass(value):
        yield from parameters(name, value)
        for attribute in vars(value):
            is_field = attribute in getattr(value, "__dataclass_fields__", ())
            if not (attribute.startswith("_") or is_field) and hasattr(value, attribute):
                yield from members(f"{name}.{attribute}", getattr(value, attribute))


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"{module.__name__}.{name}" for module in (middleware, routing) for name in module.__all__)
    for name, command in command_line.commands.items():
        yield from (
            f"$ syncpool {name} {flag}" for option in command.params for flag in option.opts if "-" in flag
        )
    for each in [*MEASURES.values(), *DISTRIBUTIONS.values()]:
        names = [each.prometheus, each.opentelemetry, *_FORMER_NAMES.get(each.opentelemetry, ())]
        yield from (f"metric {name}" for name in names)
    yield from (f"metric {name}" for name in [*_ATTRIBUTES.values(), _POOL])


def test_public_surface_is_as_pinned():
    assert set(surface()) == set((ROOT / "tests" / "surface.txt").read_text().splitlines())


def documented():
    """Yield each public class and function of the core, with its name."""
    for name in syncpool.__all__:
        yield name, (value := getattr(syncpool, name))
        if inspect.isclass(value):
            for attribute in vars(value):
                member = getattr(value, attribute, None)
                if not attribute.startswith("_") and (
                    inspect.isroutine(member) or isinstance(member, property)
                ):
                    yield f"{name}.{attribute}", member


def test_every_public_name_and_argument_has_a_docstring():
    missing = []
    for name, value in documented():
        text = value.__doc__ or ""
        if not text or text.startswith(f"{name}("):  # the one that a dataclass makes up
            missing.append(name)
        elif callable(value) and not (inspect.isclass(value) and issubclass(value, (Exception, enum.Enum))):
            shared = (
                ["timeout", "settings", "label", "leak_threshold"] if "arguments are those of" in text else []
            )
            arguments = inspect.signature(value).parameters.keys() - {"self", *shared}
            missing += [f"{name}({argument})" for argument in arguments if f":param {argument}:" not in text]
    assert missing == []
