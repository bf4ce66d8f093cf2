import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.__main__ import ROOT, find_cases, measure
from benchmarks.support.record import Record

MACHINE = {"device": "a card", "versions": {"torch": "2.11.0"}}


def run(path, machine=MACHINE, resume=False, **divisors):
    cases = [
        (Path(), SimpleNamespace(name=name, run=lambda by=by: {"ms": 1 / by}))
        for name, by in divisors.items()
    ]
    measure(cases, record := Record(path, machine, resume), brief=False)
    stored = json.loads(path.read_text())["cases"]
    return record.failed, {name: case["ms"] for name, case in stored.items()}


def test_a_failure_loses_one_case_and_resuming_runs_only_that(tmp_path):
    path = tmp_path / "results.json"
    assert run(path, a=1, b=0, c=3) == (["b"], {"a": 1, "c": 0.333})
    assert run(path, resume=True, a=2, b=2, c=2) == ([], {"a": 1, "b": 0.5, "c": 0.333})
    assert run(path, a=4) == ([], {"a": 0.25})


def test_figures_of_two_devices_are_never_mixed(tmp_path):
    path = tmp_path / "results.json"
    run(path, a=1)
    before = path.read_text()
    with pytest.raises(SystemExit, match="another device"):
        run(path, MACHINE | {"device": "another card"}, resume=True, b=1)
    assert path.read_text() == before


def test_every_benchmark_loads_and_has_its_own_name():
    names = [case.name for _, case in find_cases([ROOT], "")]
    assert len(set(names)) == len(names) > 50
