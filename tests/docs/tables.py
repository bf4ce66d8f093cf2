"""The manual's table of denoisers. `python -m tests.docs.tables` rewrites it."""

from pathlib import Path

from benchmarks.support.pages import filled
from ditfuse.patching.search import DENOISERS
from ditfuse.samples.denoisers import SAMPLES

PAGE = Path(__file__).parents[2] / "docs/diffusers.md"


def page_text():
    names = {sample.class_name: f"`{name}`" for name, sample in SAMPLES.items()}
    rows = [
        f"| `{model}` | {', '.join(f'`{block}`' for block in blocks)} | {names.get(model, '')} |"
        for model, *blocks in DENOISERS.values()
    ]
    table = ["| Model | Its blocks | `demo --family` |", "| --- | --- | --- |", *rows]
    return filled(PAGE.read_text(), {"denoisers": "\n".join(table)})


if __name__ == "__main__":
    PAGE.write_text(page_text())
