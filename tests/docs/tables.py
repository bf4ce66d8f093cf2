"""The manual's table of denoisers. `python -m tests.docs.tables` rewrites it."""

from pathlib import Path

from benchmarks.support.pages import filled
from ditfuse.patching.family import TABLE, Kind
from ditfuse.patching.search import family_in
from ditfuse.samples.denoisers import SAMPLES

PAGE = Path(__file__).parents[2] / "docs/diffusers.md"


def page_text():
    names = {sample.class_name: f"`{name}`" for name, sample in SAMPLES.items()}
    rows = []
    for row in (row for row in TABLE.values() if row.kind is Kind.DENOISER):
        blocks = dict.fromkeys(f"`{own.stock_class.__name__}`" for own in family_in(row).blocks)
        rows.append(f"| `{row.model}` | {', '.join(blocks)} | {names.get(row.model, '')} |")
    table = ["| Model | Its blocks | `demo --family` |", "| --- | --- | --- |", *rows]
    return filled(PAGE.read_text(), {"denoisers": "\n".join(table)})


if __name__ == "__main__":
    PAGE.write_text(page_text())
