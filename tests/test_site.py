"""The manual builds as a site, holds the whole public surface, and refuses a broken link."""

import html
import inspect
import re
import shutil
import subprocess
import sys

import pytest

import syncpool

from .helpers import ROOT

pytestmark = pytest.mark.slow
SURFACE = (ROOT / "tests/surface.txt").read_text().splitlines()


def build(source, site):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--no-color", "--fail-on-warning", source, site]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def text_of(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def small_manual(folder, index):
    """Build a manual of two pages with the project's settings."""
    (source := folder / "docs").mkdir()
    for name in ("conf.py", "site.css"):
        shutil.copy(ROOT / "docs" / name, source)
    (folder / "example.py").write_text("pass\n")
    (source / "other.rst").write_text("Other\n=====\n\nA part\n------\n")
    (source / "index.rst").write_text(f"Index\n=====\n\n{index}\n\n.. toctree::\n   :hidden:\n\n   other\n")
    return build(source, folder / "site")


def test_the_site_documents_the_whole_public_surface(tmp_path):
    done = build(ROOT / "docs", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    pages = {page.name: page.read_text() for page in tmp_path.glob("*.html")}
    reference = "".join(markup for name, markup in pages.items() if name.startswith("reference"))
    signatures = dict(re.findall(r'<dt class="sig[^"]*" id="([\w.]+)">(.*?)</dt>', reference, re.DOTALL))

    def is_documented(line):
        if line.startswith("$"):
            return line.split()[-1] in text_of(pages["reference-cli.html"])
        if line.startswith("metric"):
            return line.split()[-1] in text_of(pages["reference-integrations.html"])
        name, argument = re.match(r"([\w.]+)(?:\((?:\d+: )?(\w+))?", line).groups(default="")
        return name in signatures and argument in re.findall(r"\w*", text_of(signatures[name]))

    assert [line for line in SURFACE if not is_documented(line)] == []

    # Inherited members and the values of the enums too.
    exports = [getattr(syncpool, name) for name in syncpool.__all__]
    classes = [cls for cls in exports if inspect.isclass(cls) and not issubclass(cls, (Exception, str))]
    names = {*syncpool.__all__, *syncpool.CloseReason, *syncpool.EventKind}
    for each in [*filter(inspect.isfunction, exports), *classes]:
        names |= inspect.signature(each).parameters.keys() - {"options"}
    names |= {name for cls in classes for name in dir(cls) if not name.startswith("_")}
    assert names - set(re.findall(r"\w+", text_of(reference))) == set()


def test_links_to_files_become_links_in_the_site(tmp_path):
    done = small_manual(tmp_path, "`page <other.rst>`_ `part <other.rst#a-part>`_ `code <../example.py>`_")
    assert (done.returncode, done.stderr) == (0, "")
    index = (tmp_path / "site/index.html").read_text()
    links = {text_of(text): uri for uri, text in re.findall(r'<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', index)}
    assert (links["page"], links["part"]) == ("other.html", "other.html#a-part")
    assert (tmp_path / "site" / links["code"]).read_text() == "pass\n"


@pytest.mark.parametrize("target", ["gone.rst", "other.rst#gone", "../gone.py"])
def test_a_broken_link_fails_the_build(tmp_path, target):
    done = small_manual(tmp_path, f"`text <{target}>`_")
    assert done.returncode != 0
    assert re.search(r"index\.rst.*broken link.*gone", done.stderr)
