"""The shipped rules, run by promtool."""

import json
import re
import subprocess

import pytest

from syncpool._telemetry.catalog import MEASURES
from syncpool.prometheus import RULES
from tests.testbed.programs import program

from ..helpers import ROOT

pytestmark = pytest.mark.slow

#: An alert, a series, its values 15 s apart, and whether the alert fires at some times.
CASES = [
    ("CallersWaiting", "waiting_callers", "0 2 1 3 1 0", {"30s": 0, "45s": 1, "75s": 0}),
    ("CallersWaiting", "waiting_callers", "5 5 0 5 5 0", {"30s": 0, "60s": 0}),
    ("Saturated", "saturated", "0 1 1 1 0", {"30s": 0, "45s": 1, "60s": 0}),
    ("Refusing", 'refusals_total,reason="queue_target"', "0+5x12 60x10", {"90s": 0, "3m": 1, "5m": 0}),
    ("Refusing", 'refusals_total,reason="deadline"', "0 0 9x20", {"1m": 0, "150s": 0}),
    ("Leak", "leaks_total", "0x50 1x60", {"12m": 0, "13m": 1, "24m": 0}),
    ("Leak", "leaks_total", "_x4 1x60", {"30s": 0, "2m": 1, "12m": 0}),
    ("Leak", "leaks_total", "3x50 0x20", {"14m": 0}),
    ("BreakerOpen", "breaker_open", "0 1 0 1 0x10", {"0s": 0, "15s": 1, "30s": 1, "2m": 0}),
    ("ReplicaLag", "replica_lag_seconds", "0 11+15x5 0", {"60s": 0, "75s": 1, "105s": 0}),
    ("ReplicaLag", "replica_lag_seconds", "9x20", {"3m": 0}),
    ("ReplicaOut", 'replica_role,role="down"', "0 1x5 0", {"60s": 0, "75s": 1, "105s": 0}),
    ("ReplicaOut", 'replica_role,role="unknown"', "1x20", {"3m": 0}),
]
ALERTS = re.findall(r"alert: (\w+)", RULES.read_text())


def promtool(*arguments):
    done = subprocess.run([program("promtool", "prometheus"), *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def scenario(alert, series, values, expected):
    name, comma, labels = series.partition(",")
    firing = 'count(ALERTS{alertstate="firing",pool="shop",alertname="Syncpool' + alert + '"}) or vector(0)'
    return {
        "name": f"{alert}: {values}",
        "interval": "15s",
        "input_series": [{"series": f'syncpool_{name}{{pool="shop"{comma}{labels}}}', "values": values}],
        "promql_expr_test": [
            {"expr": firing, "eval_time": time, "exp_samples": [{"labels": "{}", "value": count}]}
            for time, count in expected.items()
        ],
    }


def test_each_alert_fires_and_ends_when_it_should(tmp_path):
    assert {f"Syncpool{case[0]}" for case in CASES} == set(ALERTS)
    tests = [scenario(*case) for case in CASES]
    path = tmp_path / "tests.yml"  # JSON is YAML
    path.write_text(json.dumps({"rule_files": [str(RULES)], "evaluation_interval": "15s", "tests": tests}))
    promtool("check", "rules", RULES)
    promtool("test", "rules", path)


def test_rules_use_exported_names_and_say_what_to_do():
    text, runbook = RULES.read_text(), (ROOT / "docs/runbook.rst").read_text()
    assert set(re.findall(r"syncpool_\w+", text)) <= {each.prometheus for each in MEASURES.values()}
    assert text.count("action:") == len(ALERTS)
    assert [alert for alert in ALERTS if alert not in runbook] == []
