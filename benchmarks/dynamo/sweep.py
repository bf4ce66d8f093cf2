"""Compiles each of diffusers' transformers, built small, with the backend, and compares bits.

Without a GPU the ops run their references, which tests the rewriting alone.
"""

import argparse
import json
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.dynamo.zoo import ZOO, unbuilt
from ditfuse.dynamo.backend import compile_graph
from ditfuse.runtime.choice import backend
from ditfuse.runtime.evidence import same_bits
from ditfuse.runtime.step import counting


def examine(name: str) -> dict[str, Any]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sample = ZOO[name]
    model = sample.model(torch.bfloat16, device)
    inputs = sample.inputs(model, torch.bfloat16, device, batch=2)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=compile_graph)

    def leaves(run: Any) -> list[torch.Tensor]:
        torch.manual_seed(0)
        return [y for y in tree_leaves(run(**inputs)) if isinstance(y, torch.Tensor)]

    with torch.no_grad(), backend("auto" if device == "cuda" else "torch"):
        expected, start = leaves(model), time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            leaves(compiled)  # The first call of a graph returns eager's own results.
        seconds = time.perf_counter() - start
        with counting() as counts:
            found = leaves(compiled)
    eager = [reason.partition(": ")[2] for reason in counts.reasons if reason.startswith("A graph")]
    return {
        "identical": len(found) == len(expected) and all(map(same_bits, found, expected)),
        "ops": counts.fused + sum(n for why, n in counts.reasons.items() if "'torch'" in why),
        "eager": eager,
        "compile_s": round(seconds, 1),
    }


def _attempt(name: str) -> dict[str, Any]:
    torch.set_num_threads(1)
    try:
        return examine(name)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"}


def summary(found: dict[str, dict[str, Any]]) -> str:
    whole = [name for name, own in found.items() if own.get("identical") and not own["eager"]]
    lines = [f"{len(whole)} of {len(found)} are identical, with every graph compiled."]
    for name, own in found.items():
        lines += [f"{name} DIFFERS"] * (own.get("identical") is False)
        lines += [f"{name}: {why}" for why in own.get("eager", [own.get("error")])]
    return "\n".join([*lines, f"Not built: {', '.join(unbuilt())}"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dynamo.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of class names (default: all)")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("build/sweep.json"))
    given = parser.parse_args()
    names = [name for name in ZOO if any(part in name for part in given.names or [""])]
    given.output.parent.mkdir(parents=True, exist_ok=True)
    found = {}
    with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, own in zip(names, pool.map(_attempt, names)):
            found[name] = own
            given.output.write_text(json.dumps(found, indent=1) + "\n")
    print(summary(found))
    return 0 if all(own.get("identical") for own in found.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
