import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.support import pages, record
from benchmarks.support.cases import ROOT, find_cases
from benchmarks.support.record import Record
from benchmarks.support.running import measure

MACHINE = {"device": "a card", "versions": {"torch": "2.11.0"}}


@pytest.fixture(autouse=True)
def _no_peak_to_reset(monkeypatch):
    monkeypatch.setattr("torch.cuda.reset_peak_memory_stats", lambda: None)


def run(path, machine=MACHINE, resume=False, **divisors):
    cases = [
        (Path(), SimpleNamespace(name=name, run=lambda by=by: {"ms": 1 / by}))
        for name, by in divisors.items()
    ]
    measure(cases, kept := Record(path, machine, resume), brief=False)
    stored = json.loads(path.read_text())["cases"]
    return kept.failed, {name: case["ms"] for name, case in stored.items()}


def test_a_failure_loses_one_case_and_resuming_runs_only_that(tmp_path):
    path = tmp_path / "results.json"
    assert run(path, a=1, b=0, c=3) == (["b"], {"a": 1, "c": 0.333})
    assert run(path, resume=True, a=2, b=2, c=2) == ([], {"a": 1, "b": 0.5, "c": 0.333})
    assert run(path, a=4) == ([], {"a": 0.25})


def test_resuming_measures_again_what_is_of_other_code(tmp_path, monkeypatch):
    path = tmp_path / "results.json"
    run(path, a=1, b=1)
    monkeypatch.setattr(record, "source_digest", lambda: "changed")
    assert run(path, resume=True, a=2) == ([], {"a": 0.5})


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


def test_publishing_replaces_the_runs_cases_and_drops_those_that_are_gone(tmp_path):
    docs = shutil.copytree(ROOT.parent / "docs", tmp_path / "docs")
    stored = json.loads((docs / "benchmarks.json").read_text())
    changed, gone, *others = (
        name for name, own in stored["cases"].items() if own["kind"] == "step"
    )
    case = stored["cases"][changed]
    case["contenders"]["stock"]["step_ms"] = 12345.6
    (run := tmp_path / "run.json").write_text(json.dumps(stored | {"cases": {changed: case}}))
    pages.publish(run, docs, [name for name in stored["cases"] if name != gone], newest=False)
    assert f"| {changed} | 12345.6 |" in (docs / "benchmarks.md").read_text()
    now = json.loads((docs / "benchmarks.json").read_text())["cases"]
    assert gone not in now and now.keys() >= {*others}
