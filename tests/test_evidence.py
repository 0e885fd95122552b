"""The page of evidence shows what the benchmarks recorded."""

import re
from statistics import median

import pytest

from benchmarks import evidence, results
from benchmarks.evidence import faults, speed
from benchmarks.results import LOOPBACK, NETWORK

DATA = {part: result.figures for part, result in evidence.recorded().items()}


def chart_labels(name):
    chart = (evidence.PAGE.parent / f"charts/{name}.svg").read_text(encoding="utf-8")
    return set(re.findall(r">([^<]+)</text>", chart))


def test_tables_agree_with_the_data():
    pages = [page.read_text(encoding="utf-8") for page in evidence.PAGES]
    assert pages == evidence.filled(pages, evidence.recorded()), "run `make evidence`"


def test_charts_agree_with_the_data():
    ratios = {f"{median(row.ratios(DATA, link)):.2f}" for row in speed.HEADLINE for link in speed.LINKS}
    rates = {f"{median(rates):,.0f}" for link in speed.LINKS for rates in DATA["transaction"][link].values()}
    assert ratios <= chart_labels("headline"), "run `make evidence`"
    assert rates <= chart_labels("transactions"), "run `make evidence`"
    assert set(map(str, faults.rows_held(DATA).values())) <= chart_labels("drills"), "run `make evidence`"


def test_ratio_is_to_the_fastest_peer_of_its_kind_and_a_loss_is_marked():
    peers = {"slow, safe": [10, 10, 10], "fast, safe": [100, 50, 200], "fastest, bare": [900, 900, 900]}
    links = {NETWORK: {"syncpool": [300, 100, 200], **peers}, LOOPBACK: {"syncpool": [50, 25, 100], **peers}}
    words = speed.headline({"queue": links}).split()
    assert "2.00 (1.50 to 2.50) **0.50 (0.50 to 0.50)**" in " ".join(words)


def test_latency_is_compared_with_the_bare_peers_in_the_same_round():
    pools = {
        "syncpool": {"p50": [4, 5, 6], "p95": [30, 20, 80]},
        "psycopg_pool, bare": {"p50": [3, 4, 5], "p95": [10, 20, 40]},
    }
    words = speed.latency({"flask-five": {"latency": {"offered": [90, 100, 120], "pools": pools}}}).split()
    assert "syncpool 5.0 30.0 2.00 (1.50 to 2.50) at 100 a second psycopg_pool, bare 4.0 20.0" in " ".join(
        words
    )


def test_page_with_no_place_for_a_table_is_refused():
    with pytest.raises(ValueError, match="table headline"):
        evidence.filled(["Evidence\n========\n"], evidence.recorded())


def test_recording_some_rows_keeps_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "FOLDER", tmp_path)
    results.save("part", {"gone": [1], "kept": [2, 3], "rerun": [4]}, "15.1")
    results.save("part", {"rerun": [5]}, "15.1", keep=["rerun", "never run", "kept"])
    assert list(results.load("part").figures.items()) == [("rerun", [5]), ("kept", [2, 3])]
