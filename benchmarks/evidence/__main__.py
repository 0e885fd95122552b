"""Rewrite the tables and charts of docs/evidence.rst and benchmarks/README.rst from benchmarks/data."""

from . import PAGE, PAGES, charts, filled, recorded

parts = recorded()
for page, text in zip(
    PAGES, filled([page.read_text(encoding="utf-8") for page in PAGES], parts), strict=True
):
    page.write_text(text, encoding="utf-8")
charts.draw({part: result.figures for part, result in parts.items()}, PAGE.parent / "charts")
