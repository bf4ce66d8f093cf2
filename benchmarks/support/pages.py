"""Stores a run's results in the docs, and fills the pages with their tables."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.support.charts import budget_chart, chart
from benchmarks.support.tables import tables


def filled(text: str, sections: dict[str, str]) -> str:
    """`text` with each `<!-- name -->` … `<!-- end -->` holding that section."""
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda m: f"<!-- {m[1]} -->\n{sections[m[1]]}\n<!-- end -->",
        text,
        flags=re.DOTALL,
    )


PAGES = ("benchmarks.md", "benchmarks-ops.md", "offloading.md")
_STORED = {"": "benchmarks.json", "newest_": "benchmarks-newest.json"}
"""By the prefix of their sections' names."""


def page_text(page: Path) -> str:
    """The page with the tables of the stored results."""
    sections = {
        prefix + name: text
        for prefix, stored in _STORED.items()
        for name, text in tables(json.loads((page.parent / stored).read_text())).items()
    }
    return filled(page.read_text(), sections)


def publish(source: Path, docs: Path, names: Sequence[str], newest: bool) -> None:
    """The run's cases replace the stored ones. Others stay, if they are among the present `names`.

    Figures of two devices or versions are never mixed.
    """
    path = docs / _STORED["newest_" * newest]
    run, stored = (json.loads(own.read_text()) for own in (source, path))
    is_alike = all(run[key] == stored[key] for key in ("device", "versions"))
    cases = stored["cases"] | run["cases"] if is_alike else run["cases"]
    results = run | {"cases": {name: cases[name] for name in names if name in cases}}
    path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    if not newest:
        chart(results, "step", docs / "benchmarks-steps.svg")
        chart(results, "part", docs / "benchmarks-parts.svg")
        budget_chart(results, docs / "benchmarks-offloading.svg")
    for page in PAGES:
        (docs / page).write_text(page_text(docs / page))
