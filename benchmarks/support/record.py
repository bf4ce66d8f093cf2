"""A run's results, stored after each step, so that a failure or a time limit loses no others."""

import contextlib
import gc
import hashlib
import json
import sys
import time
import traceback
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import ditfuse


def machine() -> dict[str, Any]:
    names = "torch", "triton", "diffusers", "transformers"
    versions = {name: metadata.version(name) for name in names}
    return {"device": torch.cuda.get_device_name(), "versions": versions}


def source_digest() -> str:
    """It changes with any file of the package, and needs no git."""
    files = sorted(Path(ditfuse.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


def free_memory() -> None:
    torch.compiler.reset()
    gc.collect()  # A compiled module refers to itself, so only this frees its weights.
    torch.cuda.empty_cache()


class Record:
    def __init__(self, path: Path, machine: dict[str, Any], resume: bool) -> None:
        self._path, self._start = path, time.monotonic()
        self.results = machine | {"cases": {}}
        self.failed: list[str] = []
        if resume and path.exists():
            self.results = json.loads(path.read_text())
            if {key: self.results[key] for key in machine} != machine:
                sys.exit(
                    f"{path} is from another device or other versions, so it cannot be resumed"
                )
        self._source = source_digest()
        found = self.results["cases"].items()
        self.cases = {name: case for name, case in found if case.get("source") == self._source}
        self.results["cases"] = self.cases

    def add(self, name: str, figures: dict[str, Any]) -> None:
        self.cases[name] = figures | {"source": self._source}

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception:  # The other cases are still worth their time.
            traceback.print_exc()
            self.failed.append(name)
        print(f"{time.monotonic() - self._start:4.0f} s  {name}", file=sys.stderr, flush=True)
        rounded = json.loads(json.dumps(self.results), parse_float=lambda x: round(float(x), 3))
        self._path.write_text(json.dumps(rounded, indent=1, ensure_ascii=False) + "\n")
        free_memory()
