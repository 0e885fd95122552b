"""The manual's examples run, and its pages are well formed."""

import inspect
import re

import pytest
from docutils import nodes
from docutils.core import publish_doctree

import syncpool

from .helpers import ROOT, run_python

PAGES = [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))]
SHOP = """
drop table if exists accounts;
create table accounts (id int primary key, balance int);
insert into accounts values (1, 100), (2, 100);
"""


def parse(page):
    return publish_doctree(page.read_text(), settings_overrides={"halt_level": 2, "syntax_highlight": "none"})


def examples(page):
    return [
        block.astext() for block in parse(page).findall(nodes.literal_block) if "python" in block["classes"]
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run_and_print_what_they_say(page, server):
    """A page's examples run as one program. A comment after a `print` gives its output."""
    server.sql(SHOP)
    program = "\n".join(examples(page))
    url = f"postgresql://postgres:{server.password}@{server.host}:{server.port}/postgres"
    printed = run_python(program, DATABASE_URL=url, PYTHONWARNINGS="error")
    assert printed.splitlines() == re.findall(r"print\(.*\) +# (.*)", program)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = [link["refuri"] for link in parse(page).findall(nodes.reference) if "refuri" in link]
    assert [uri for uri in targets if "://" not in uri and not (page.parent / uri).exists()] == []


def test_every_public_name_and_option_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    exports = [getattr(syncpool, name) for name in syncpool.__all__]
    classes = [cls for cls in exports if inspect.isclass(cls) and not issubclass(cls, Exception)]
    names = {*syncpool.__all__, *syncpool.CloseReason, *syncpool.EventKind}
    for function in filter(inspect.isfunction, exports):
        names |= inspect.signature(function).parameters.keys()
    for cls in classes:
        if not issubclass(cls, str):
            names |= {name for name in dir(cls) if not name.startswith("_")}
            names |= inspect.signature(cls).parameters.keys() - {"unknown", "options"}
    assert sorted(name for name in names if not re.search(rf"``[^`]*\b{name}\b", manual)) == []
