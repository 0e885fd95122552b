"""Sphinx's settings, and the hooks that make links in the site out of plain files and docstrings."""

import re
from pathlib import Path
from urllib.parse import urlsplit

from docutils import nodes
from sphinx import addnodes
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective
from sphinx.util.nodes import make_refnode

import syncpool
from syncpool._telemetry.catalog import DISTRIBUTIONS, MEASURES
from syncpool.cli.commands import syncpool as command_line

project = "syncpool"
release = syncpool.__version__

extensions = ["sphinx.ext.autodoc"]
default_role = "py:obj"
highlight_language = "none"
toc_object_entries_show_parents = "hide"

autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
python_maximum_signature_line_length = 160

html_theme = "furo"
html_title = f"syncpool {release}"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False

logger = logging.getLogger(__name__)


def link_files(app, doctree):
    """Turn each link to a page's file into a link to the page, and one to any other file into a download."""
    for link in list(doctree.findall(nodes.reference)):
        uri = urlsplit(link.get("refuri", ""))
        if uri.scheme or not uri.path:
            continue
        if not Path(app.srcdir, uri.path).is_file():
            logger.warning("broken link: there is no file %r", uri.path, location=link)
        elif (page := app.env.path2doc(uri.path)) in app.env.found_docs:
            pending = addnodes.pending_xref("", nodes.inline("", "", *link.children), refdoc=app.env.docname)
            pending.attributes.update(refdomain="", reftype="page", reftarget=page, section=uri.fragment)
            link.replace_self(pending)
        else:
            link.replace_self(addnodes.download_reference("", "", *link.children, reftarget=uri.path))


def resolve_page(app, env, node, text):
    """Return the link to a page or to one of its sections, once every page has been read."""
    if node["reftype"] != "page":
        return None
    page, section = node["reftarget"], node["section"]
    if section and not any(section in each["ids"] for each in env.get_doctree(page).findall(nodes.Element)):
        logger.warning("broken link: %s.rst has no section %r", page, section, location=node)
    return make_refnode(app.builder, node["refdoc"], page, section, text)


def resolve_core_name(app, env, node, text):
    """Return the link for a name such as `PoolTimeout` in the docstring of an integration."""
    if node.get("refdomain") != "py" or node["reftarget"].partition(".")[0] not in syncpool.__all__:
        return None
    name = f"syncpool.{node['reftarget']}"
    return env.domains["py"].resolve_xref(env, node["refdoc"], app.builder, "obj", name, node, text)


def tidy_signature(app, what, name, value, options, signature, returns):
    """Return a signature without the casts for the type checker."""
    if signature is None:
        return None
    if what == "exception":  # its arguments are psycopg's, and only the pool passes them
        return "", None
    return re.sub(r"cast\(.Any., ([\w.]+)\)", r"\1", signature), returns


def hide_private_modules(app, doctree):
    """Show a class such as `Lock` without the private module that defines it."""
    for prefix in list(doctree.findall(addnodes.desc_addname)):
        if "._" in prefix.astext():
            prefix.parent.remove(prefix)


class CommandHelp(SphinxDirective):
    """Shows what a command prints for ``--help``."""

    required_arguments = 1

    def run(self):
        command = command_line.commands[self.arguments[0]]
        text = command.get_help(command.context_class(command, info_name=f"syncpool {command.name}"))
        return [nodes.literal_block(text, text)]


class MetricsTable(SphinxDirective):
    """Lists every exported metric."""

    def run(self):
        kinds = {
            "sum": "Gauge, summed over workers.",
            "max": "Gauge, of the worst worker.",
            "counter": "Counter.",
        }
        rows = [
            (each, f"{kinds[each.kind]} {each.help}" + f" Label: ``{each.label}``." * bool(each.label))
            for each in MEASURES.values()
        ]
        rows += [(each, f"Histogram, in seconds. {each.help}") for each in DISTRIBUTIONS.values()]
        return self.parse_text_to_nodes(
            "".join(f"``{m.prometheus}``, ``{m.opentelemetry}``\n    {text.strip()}\n" for m, text in rows)
        )


def setup(app):
    app.add_directive("command-help", CommandHelp)
    app.add_directive("metrics-table", MetricsTable)
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("doctree-read", link_files, priority=100)  # before Sphinx collects the downloads
    app.connect("doctree-read", hide_private_modules)
    app.connect("missing-reference", resolve_page)
    app.connect("missing-reference", resolve_core_name)
