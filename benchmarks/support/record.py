"""A run's results, stored after each step, so that a failure or a time limit loses no others."""

import contextlib
import gc
import json
import sys
import time
import traceback
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch


def machine() -> dict[str, Any]:
    names = "torch", "triton", "diffusers", "transformers"
    versions = {name: metadata.version(name) for name in names}
    return {"device": torch.cuda.get_device_name(), "versions": versions}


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
        self.cases: dict[str, Any] = self.results["cases"]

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
        torch.compiler.reset()
        gc.collect()  # A compiled module refers to itself, so only this frees its weights.
        torch.cuda.empty_cache()
