"""Stores a run's results in the docs, and fills the pages with their tables."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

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


def stored(docs: Path, newest: bool = False) -> dict[str, Any]:
    return json.loads((docs / _STORED["newest_" * newest]).read_text())


def page_text(page: Path) -> str:
    """The page with the tables of the stored results."""
    sections = {
        prefix + name: text
        for prefix in _STORED
        for name, text in tables(stored(page.parent, bool(prefix))).items()
    }
    return filled(page.read_text(), sections)


def publish(source: Path, docs: Path, names: Sequence[str], newest: bool) -> None:
    """The run's cases replace the stored ones. Others stay, if they are among the present `names`.

    Figures of two devices or versions are never mixed.
    """
    run, earlier = json.loads(source.read_text()), stored(docs, newest)
    is_alike = all(run[key] == earlier[key] for key in ("device", "versions"))
    cases = earlier["cases"] | run["cases"] if is_alike else run["cases"]
    results = run | {"cases": {name: cases[name] for name in names if name in cases}}
    text = json.dumps(results, indent=1, ensure_ascii=False) + "\n"
    (docs / _STORED["newest_" * newest]).write_text(text)
    if not newest:
        chart(results, "step", docs / "benchmarks-steps.svg")
        chart(results, "part", docs / "benchmarks-parts.svg")
        budget_chart(results, docs / "benchmarks-offloading.svg")
    for page in PAGES:
        (docs / page).write_text(page_text(docs / page))
