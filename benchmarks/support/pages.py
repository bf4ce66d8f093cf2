"""Stores a run's results in the docs, and fills the pages with their tables."""

import json
import re
from pathlib import Path

from benchmarks.support.presentation import budget_chart, chart, tables


def filled(text: str, sections: dict[str, str]) -> str:
    """`text` with each `<!-- name -->` … `<!-- end -->` holding that section."""
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda m: f"<!-- {m[1]} -->\n{sections[m[1]]}\n<!-- end -->",
        text,
        flags=re.DOTALL,
    )


# Each page, with the results that fill it, by the prefix of their sections' names.
PAGES = {
    "benchmarks.md": {"": "benchmarks.json"},
    "benchmarks-newest.md": {"": "benchmarks-newest.json"},
    "benchmarks-pipelines.md": {
        "": "benchmarks-pipelines.json",
        "newest_": "benchmarks-pipelines-newest.json",
    },
    "benchmarks-weights.md": {"": "benchmarks-weights.json"},
    "offloading.md": {"": "benchmarks-offloading.json"},
}
# The kinds of cases that are stored together, so that each group can be run alone.
_GROUPS = {
    "benchmarks": ("step", "op", "idle"),
    "benchmarks-pipelines": ("part", "scale", "map op", "replay", "backend"),
    "benchmarks-weights": ("weights", "format"),
    "benchmarks-offloading": ("budget", "whole"),
    "benchmarks-traffic": ("traffic",),
    "benchmarks-training": ("training", "backward"),
}


def page_text(page: Path) -> str:
    """The page with the tables of its stored results."""
    sections = {
        prefix + name: text
        for prefix, stored in PAGES[page.name].items()
        for name, text in tables(json.loads((page.parent / stored).read_text())).items()
    }
    return filled(page.read_text(), sections)


def publish(source: Path, repository: Path, newest: bool) -> None:
    """A group's stored results are replaced if the run has any of its cases."""
    results, docs = json.loads(source.read_text()), repository / "docs"
    for stem, kinds in _GROUPS.items():
        cases = {name: case for name, case in results["cases"].items() if case["kind"] in kinds}
        if cases:
            text = json.dumps(results | {"cases": cases}, indent=1, ensure_ascii=False)
            (docs / f"{stem}{'-newest' * newest}.json").write_text(text + "\n")
        if cases and not newest:
            draw = budget_chart if "budget" in kinds else chart
            draw(results | {"cases": cases}, docs / f"{stem}.svg")
    for page in PAGES:
        (docs / page).write_text(page_text(docs / page))
