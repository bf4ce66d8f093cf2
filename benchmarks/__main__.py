"""Runs each `bench_*.py` below this folder, and writes JSON and tables."""

import argparse
import json
import sys
from pathlib import Path

import torch

from benchmarks.support import pages
from benchmarks.support.cases import DOCS, ROOT, find_cases
from benchmarks.support.record import Record, machine, source_digest
from benchmarks.support.running import measure
from benchmarks.support.tables import tables


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "paths", nargs="*", type=Path, default=[ROOT], help="files or folders to run"
    )
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="only cases whose module or name has it"
    )
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), metavar="FOLDER")
    parser.add_argument(
        "--publish", type=Path, metavar="JSON", help="run nothing; put these results in the docs"
    )
    parser.add_argument("--brief", action="store_true", help="leave out profiles and first steps")
    parser.add_argument("--jobs", type=int, default=1, help="cases that are prepared at a time")
    parser.add_argument("--resume", action="store_true", help="keep what the folder has already")
    parser.add_argument(
        "--outdated", action="store_true", help="only cases whose published figure is of other code"
    )
    parser.add_argument(
        "--newest", action="store_true", help="the published figures are the newest PyTorch's"
    )
    parser.add_argument("--first-calls", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.publish:
        names = [case.name for _, case in find_cases([ROOT], "")]
        pages.publish(given.publish, DOCS, names, given.newest)
        return
    cases = find_cases(given.paths, given.k)
    if given.outdated:
        published, source = pages.stored(DOCS, given.newest)["cases"], source_digest()
        cases = [own for own in cases if published.get(own[1].name, {}).get("source") != source]
    if not cases or not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU" if cases else "no case matches")
    torch.set_grad_enabled(False)
    if given.first_calls:
        named = [case for _, case in cases if given.k in ("", case.name)]
        print(json.dumps([case.first_calls(given.first_calls.split()) for case in named][-1]))
        return
    given.output.mkdir(parents=True, exist_ok=True)
    record = Record(given.output / "results.json", machine(), given.resume)
    measure(cases, record, given.brief, given.jobs)
    text = "\n\n".join(tables(record.results).values())
    (given.output / "results.md").write_text(text + "\n")
    print(text)
    if record.failed:
        sys.exit(f"failed: {'; '.join(record.failed)}")


if __name__ == "__main__":
    main()
