"""The manual's examples run, and its pages are well formed."""

import re
from urllib.parse import urlsplit

import pytest
from docutils import nodes
from docutils.core import publish_doctree

from .helpers import ROOT, run_python

PAGES = [ROOT / "README.rst", ROOT / "benchmarks/README.rst", *sorted(ROOT.glob("docs/*.rst"))]
TENANCY = ROOT / "docs/multi-tenancy.rst"
SHOP = """
drop table if exists accounts;
create table accounts (id int primary key, balance int);
insert into accounts values (1, 100), (2, 100);
"""


def parse(page):
    """Return a page's tree, and raise on any flaw. Only the index and the reference may need Sphinx."""
    needs_sphinx = page.stem.startswith(("index", "reference"))
    levels = {"halt_level": 5, "report_level": 5} if needs_sphinx else {"halt_level": 2}
    return publish_doctree(page.read_text(), settings_overrides={**levels, "syntax_highlight": "none"})


def examples(page, language="python"):
    return [
        block.astext() for block in parse(page).findall(nodes.literal_block) if language in block["classes"]
    ]


def promised_output(program):
    """A comment after a `print` gives its output."""
    return re.findall(r"print\(.*\) +# (.*)", program)


def run_on_shop(program, server, user="postgres"):
    """Return the lines that a program prints, with the table that the examples use."""
    server.sql(SHOP)
    url = f"postgresql://{user}:{server.password}@{server.host}:{server.port}/postgres"
    return run_python(program, DATABASE_URL=url, PYTHONWARNINGS="error").splitlines()


# The tutorial's examples are separate files, which test_tutorial.py saves and runs.
PROGRAMS = [page for page in PAGES if examples(page) and page.name != "tutorial.rst" and page != TENANCY]


@pytest.mark.parametrize("page", PROGRAMS, ids=lambda page: page.name)
def test_examples_run_and_print_what_they_say(page, server):
    """A page's examples run as one program."""
    program = "\n".join(examples(page))
    assert run_on_shop(program, server) == promised_output(program)


def test_multi_tenancy_examples_keep_tenants_apart(server):
    """They run under the page's own policy, and as an ordinary role, since a superuser would bypass it."""
    program = "\n".join(examples(TENANCY))
    server.sql(f"create role shop login password '{server.password}'")
    try:
        server.sql("\n".join(["drop table if exists orders;", *examples(TENANCY, "sql")]))
        assert run_on_shop(program, server, user="shop") == promised_output(program)
    finally:
        server.sql("drop table if exists orders; drop role shop")


def test_django_accepts_the_checklists_settings(server):
    start_django = f"""
import django, django.conf, django.core.handlers.wsgi, django.db
DATABASES["default"].update(HOST={server.host!r}, PORT={server.port}, NAME="postgres")
DATABASES["default"].update(USER="postgres", PASSWORD={server.password!r})
django.conf.settings.configure(INSTALLED_APPS=INSTALLED_APPS, DATABASES=DATABASES, MIDDLEWARE=MIDDLEWARE)
django.setup()
django.core.handlers.wsgi.WSGIHandler()  # loads the middleware
print(django.db.connection.pool.query("show statement_timeout"))
"""
    program = "\n".join([*examples(ROOT / "docs/production.rst"), start_django])
    assert run_on_shop(program, server)[-1] == "[('30s',)]"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = [urlsplit(link.get("refuri", "")) for link in parse(page).findall(nodes.reference)]
    assert [link.path for link in links if not link.scheme and not (page.parent / link.path).exists()] == []
