"""Finds the cases of the `bench_*.py` files."""

import importlib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
DOCS = ROOT.parent / "docs"


def find_cases(paths: list[Path], pattern: str) -> list[tuple[Path, Any]]:
    files = sorted(
        f for path in paths for f in ([path] if path.is_file() else path.rglob("bench_*.py"))
    )
    found = []
    for file in sorted(files, key=lambda file: "ops" not in file.parts):
        name = ".".join(file.resolve().relative_to(ROOT.resolve().parent).with_suffix("").parts)
        cases = importlib.import_module(name).CASES
        found += [
            (file, case) for case in cases if pattern.lower() in f"{name} {case.name}".lower()
        ]
    return found
