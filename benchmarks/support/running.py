"""Measures cases, one or several at a time: first steps, then times, then profiles."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.support import crew, pages
from benchmarks.support.cases import DOCS, find_cases
from benchmarks.support.op_case import OpCase
from benchmarks.support.record import Record, free_memory

Cases = list[tuple[Path, Any]]


def in_new_process(file: Path, name: str, contenders: str, **environment: str) -> dict[str, float]:
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        str(file),
        "-k",
        name,
        "--first-calls",
        contenders,
    ]
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{name} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def first_calls(cases: Cases, record: Record, timed: bool) -> dict[str, dict[str, float]]:
    """Fills the compilers' caches for the main run, and times first steps in new processes."""

    def patched(file: Path, name: str) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as cache:
            runs = [in_new_process(file, name, "ditfuse", TRITON_CACHE_DIR=cache) for _ in range(2)]
        found = {"first_cold_s": runs[0]["ditfuse"], "first_warm_s": runs[1]["ditfuse"]}
        return found | ({"patch_s": runs[1]["patch"]} if "patch" in runs[1] else {})

    named = [(file, case.name) for file, case in cases if getattr(case, "compiled", False)]
    op_files = {(file, "") for file, case in cases if isinstance(case, OpCase)}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = {
            job[1]: pool.submit(in_new_process, *job, "compile ditfuse")
            for job in (*named, *op_files)
        }
    found = {}
    for file, case in cases:
        if timed and getattr(case, "times_first_call", False):
            with record.step(f"first steps of {case.name}"):
                found[case.name] = patched(file, case.name)
                if case.compiled:
                    found[case.name]["first_compile_s"] = compiled[case.name].result()["compile"]
    return found


def _run_in_a_worker(file: Path, name: str, method: str) -> tuple[dict[str, Any], int]:
    torch.set_grad_enabled(False)
    (case,) = (case for _, case in find_cases([file], name) if case.name == name)
    try:
        return _run(case, method)
    finally:
        free_memory()


def _run(case: Any, method: str) -> tuple[dict[str, Any], int]:
    torch.cuda.reset_peak_memory_stats()
    return getattr(case, method)(), torch.cuda.max_memory_reserved()


def _runs(cases: Cases, method: str, workers: int) -> Iterator[tuple[str, Callable[[], Any]]]:
    """Each case's name, and a function that gives its figures and what it reserved on the GPU."""
    if workers == 1:
        return ((case.name, partial(_run, case, method)) for _, case in cases)
    published, room = pages.stored(DOCS)["cases"], 0.9 * torch.cuda.mem_get_info()[0]
    jobs = [
        crew.Job(
            case.name,
            partial(_run_in_a_worker, file, case.name, method),
            published.get(case.name, {}).get("gpu_bytes", room / 2),
        )
        for file, case in cases
    ]
    return ((name, future.result) for name, future in crew.side_by_side(jobs, workers, room))


def measure(cases: Cases, record: Record, brief: bool, workers: int = 1) -> None:
    due = [(file, case) for file, case in cases if case.name not in record.cases]
    due = [(file, case) for file, case in due if getattr(case, "is_possible", True)]
    firsts = {} if brief and workers > 1 else first_calls(due, record, timed=not brief)
    for name, run in _runs(due, "run", workers):
        with record.step(name):
            figures, nbytes = run()
            record.add(name, {"gpu_bytes": nbytes} | figures | firsts.get(name, {}))
    if brief:
        return
    # Profiles come last: once the profiler has run, every launch in the process is slower.
    unprofiled = {name for name, found in record.cases.items() if "profiled" not in found}
    due = [
        (file, case)
        for file, case in cases
        if case.name in unprofiled and hasattr(case, "profiles")
    ]
    for name, run in _runs(due, "profiles", workers):
        with record.step(f"profile of {name}"):
            for contender, profile in run()[0].items():
                record.cases[name]["contenders"][contender] |= profile
            record.cases[name]["profiled"] = True
