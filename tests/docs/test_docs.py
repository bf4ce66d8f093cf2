"""Runs the manual's code blocks and the examples. A tiny pipeline stands in for any download."""

import functools
import re
import runpy
import sys
from pathlib import Path

import accelerate
import diffusers
import pytest
import torch
import torch.nn.functional as F

import ditfuse
from benchmarks.support import charts, pages
from ditfuse.offloading import admission
from ditfuse.patching.family import TABLE
from tests.docs import tables
from tests.models.ranks import run_on_two_ranks
from tests.models.rig import on_kernels
from tests.offloading.simulation import SimulatedLink
from tests.support.bits import assert_agree
from tests.support.tensors import maker
from tools import pipelines

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ARCHITECTURE = ROOT / "docs/architecture.md"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.usefixtures("no_downloads")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if code_blocks(page) and page != ARCHITECTURE],
    ids=lambda page: page.name,
)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(admission, "link_to", lambda device: SimulatedLink())
    script = tmp_path / "page.py"  # A file, because recipes and kernels read their own source.
    script.write_text("\n".join(code_blocks(page)))
    assert "ditfuse" in script.read_text()
    # Left to itself, a CPU would run stock's code, and the examples would compare it with itself.
    with ditfuse.backend("auto" if DEVICE == "cuda" else "torch"), ditfuse.counting() as counts:
        runpy.run_path(str(script))
    on_references = any("set to 'torch'" in reason for reason in counts.reasons)
    assert counts.fused if DEVICE == "cuda" else on_references
    assert not any("runs eagerly" in reason for reason in counts.reasons)


def test_the_worked_examples_run_their_kernels(device, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(TABLE, "aura_flow", TABLE["flux"])  # So the page's row is removed again.
    script = tmp_path / "page.py"
    script.write_text("\n".join(code_blocks(ARCHITECTURE)))
    with on_kernels():
        ditfuse.unpatch(runpy.run_path(str(script))["block"])
    stage, model = capsys.readouterr().out.splitlines()
    assert (stage, model) == ("1 fused; {}", "ditfuse: 8 fused calls, 0 fallbacks")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_every_public_name():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("ops.md", "diffusers.md"))
    assert [name for name in ditfuse.__all__ if not re.search(rf"{name}[(`]", text)] == []


@pytest.mark.parametrize("name", pages.PAGES)
def test_the_benchmark_tables_come_from_the_stored_results(name):
    page = ROOT / "docs" / name
    assert "<!-- machine -->" in page.read_text()
    assert pages.page_text(page) == page.read_text()


@pytest.mark.parametrize(("kind", "time"), [("step", "step_ms"), ("part", "ms")])
def test_the_charts_show_the_stored_results(kind, time):
    cases = charts.charted(pages.stored(ROOT / "docs"), kind).values()
    gains = {f"{own['stock'][time] / own['ditfuse'][time]:.2f}" for own in cases}
    labels = re.findall(r">([^<]+)</text>", (ROOT / f"docs/benchmarks-{kind}s.svg").read_text())
    assert len(cases) >= 5 and gains <= set(labels)


def test_the_table_of_denoisers_comes_from_the_code():
    assert "| `Flux2Transformer2DModel` |" in tables.page_text() == tables.PAGE.read_text()


@pytest.mark.long
def test_the_table_of_pipelines_comes_from_the_code():
    found = {own.name: own.left_as_stock() for own in pipelines.pipelines()}
    assert found["FluxPipeline"] == set() and "AutoencoderKLMochi" in found["MochiPipeline"]
    if f"diffusers {diffusers.__version__}," in pipelines.PAGE.read_text():
        assert pipelines.page_text() == pipelines.PAGE.read_text()


@pytest.mark.parametrize(
    ("change", "counts"), [({"ms": 1}, True), ({"ms": 1e6}, False), ({"same_bits": False}, False)]
)
def test_a_part_counts_as_faster_only_with_stocks_bits_in_less_time(change, counts):
    figures = pages.stored(ROOT / "docs")["cases"]
    figures["FLUX.2's VAE, encode 1024²"]["contenders"]["ditfuse"] |= change
    assert ("AutoencoderKLFlux2" in pipelines.faster_classes(figures)) == counts


@pytest.mark.usefixtures("no_downloads")
@pytest.mark.long
def test_the_training_example(capsys, monkeypatch):
    monkeypatch.setattr(accelerate.state.AcceleratorState, "_shared_state", {})
    with ditfuse.backend("auto" if DEVICE == "cuda" else "torch"), ditfuse.counting() as counts:
        runpy.run_path(str(ROOT / "examples/train_lora.py"))["main"]("some/model", "2")
    assert re.search(r"step 1: loss \d", capsys.readouterr().out)
    assert (
        counts.fused if DEVICE == "cuda" else any("row_backward" in own for own in counts.reasons)
    )


def test_the_block_example(capsys):
    runpy.run_path(str(ROOT / "examples/block.py"), run_name="__main__")
    assert "identical: True" in capsys.readouterr().out


@pytest.mark.cpu_only("gloo's all-to-all needs CPU tensors")
@pytest.mark.usefixtures("no_downloads")
def test_the_context_parallel_example(tmp_path):
    def on_each_rank(mesh):
        diffusers.ContextParallelConfig = functools.partial(
            diffusers.ContextParallelConfig, mesh=mesh
        )
        sys.argv = ["context_parallel.py", "some/model", "a fox"]
        runpy.run_path(str(ROOT / "examples/context_parallel.py"), run_name="__main__")

    run_on_two_ranks(on_each_rank, tmp_path)
    assert (tmp_path / "picture.png").stat().st_size > 0


def test_each_eager_line_has_the_bits_of_its_call(device):
    section = (ROOT / "docs/ops.md").read_text().split("## From an eager line")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(.*)` \| `(.*)` \|$", section, re.MULTILINE)
    make = maker(device, torch.bfloat16)
    names = vars(ditfuse) | {"torch": torch, "F": F, "w": make(128), "q": make(2, 16, 2, 64)}
    names |= dict(zip(("x", "y"), make(2, 2, 16, 128)))
    names |= dict(zip(("gate", "scale", "shift"), make(3, 2, 1, 128)))
    names |= dict(zip(("cos", "sin"), make(2, 1, 16, 1, 64, dtype=torch.float32)))
    names["ln"] = lambda x: F.layer_norm(x, x.shape[-1:], eps=1e-6)
    assert len(rows) == 16
    for eager, call in rows:
        assert_agree(functools.partial(eval, call, names), functools.partial(eval, eager, names))
