"""Runs each `bench_*.py` below this folder, and writes JSON, a table and a chart."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.support import presentation

ROOT = Path(__file__).parent


def find_cases(paths: list[Path], pattern: str) -> list[tuple[Path, Any]]:
    files = sorted(f for path in paths for f in ([path] if path.is_file() else path.rglob("bench_*.py")))
    found = []
    for file in sorted(files, key=lambda file: file.parent.name != "ops"):
        name = ".".join(file.resolve().relative_to(ROOT.resolve().parent).with_suffix("").parts)
        cases = importlib.import_module(name).CASES
        found += [(file, case) for case in cases if pattern.lower() in f"{name} {case.name}".lower()]
    return found


def in_new_process(file: Path, name: str, contenders: str, **environment: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks", str(file), "-k", name, "--first-calls", contenders]
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"} | environment
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{name} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def first_calls(cases: list[tuple[Path, Any]]) -> dict[str, dict[str, float]]:
    """Times first steps in new processes, which also fills the compilers' caches for the main run."""

    def ours(file: Path, name: str) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as cache:
            return {
                f"first_{state}_s": in_new_process(file, name, "ditfuse", TRITON_CACHE_DIR=cache)["ditfuse"]
                for state in ("cold", "warm")
            }

    steps = [(file, case) for file, case in cases if hasattr(case, "sample") and case.compiled]
    with ThreadPoolExecutor(max((os.cpu_count() or 1) * 3 // 4, 1)) as pool:
        compiled = {c.name: pool.submit(in_new_process, f, c.name, "compile ditfuse") for f, c in steps}
        patched = {c.name: pool.submit(ours, f, c.name) for f, c in steps}
        warming = [pool.submit(in_new_process, f, "", "compile") for f in {f for f, c in cases if not hasattr(c, "sample")}]
        for job in warming:
            job.result()
        return {n: patched[n].result() | {"first_compile_s": compiled[n].result()["compile"]} for n in patched}


def measure(cases: list[tuple[Path, Any]], output: Path) -> dict[str, Any]:
    versions = {name: metadata.version(name) for name in ("torch", "triton", "diffusers")}
    results: dict[str, Any] = {"device": torch.cuda.get_device_name(), "versions": versions, "cases": {}}
    firsts = first_calls(cases)
    for _, case in cases:
        print(case.name, file=sys.stderr, flush=True)
        results["cases"][case.name] = case.run() | firsts.get(case.name, {})
        rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 3))
        output.write_text(json.dumps(rounded, indent=1, ensure_ascii=False) + "\n")
        torch.cuda.empty_cache()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT], help="files or folders to run")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases whose module or name has it")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    parser.add_argument("--publish", type=Path, metavar="JSON", help="run nothing; put these results in the docs")
    parser.add_argument("--first-calls", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.publish:
        presentation.publish(given.publish, ROOT.parent)
        return
    cases = find_cases(given.paths, given.k)
    if not cases or not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU" if cases else "no case matches")
    torch.set_grad_enabled(False)
    if given.first_calls:
        print(json.dumps([case.first_calls(given.first_calls.split()) for _, case in cases][-1]))
        return
    given.output.mkdir(parents=True, exist_ok=True)
    results = measure(cases, given.output / "results.json")
    text = "\n\n".join(presentation.tables(results).values())
    (given.output / "results.md").write_text(text + "\n")
    presentation.chart(results, given.output / "results.svg")
    print(text)


if __name__ == "__main__":
    main()
