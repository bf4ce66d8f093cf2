"""What commit 836d463 offered, and what users stored with it, keeps working."""

import json
import lzma
import pickle
import runpy
import subprocess
import sys

import pytest
import torch

import ditfuse
from ditfuse.models import flux, flux2, hunyuan_video, ltx2, qwen_image, sd3, wan, z_image
from ditfuse.runtime.choice import backend
from ditfuse.runtime.tally import counting
from ditfuse.samples.denoisers import SAMPLES
from tests.models.rig import on_kernels, tensors_of
from tests.released.make_format1 import FOLDER, MODELS, OPS, EveryOp, signatures
from tests.support.bits import assert_same_bits, on_kernel

INTERFACE = json.loads((FOLDER / "interface.json").read_text())
PICKLES = {name: family for name, (family, _) in MODELS.items()} | {
    "flux2-with-hook-slots": "flux2"
}


def pickled(name):
    return lzma.decompress((FOLDER / f"{name}.pickle.xz").read_bytes())


def test_the_pickles_come_from_every_family():
    stored = b"".join(map(pickled, MODELS))
    for family in (flux, flux2, hunyuan_video, ltx2, qwen_image, sd3, wan, z_image):
        assert family.__name__.encode() in stored


@pytest.mark.parametrize("name", PICKLES)
def test_a_pickled_model_runs_fused_with_stocks_bits(device, name):
    model, stock = (pickle.loads(pickled(name)).to(device) for _ in range(2))
    inputs = SAMPLES[PICKLES[name]].small().inputs(model, torch.bfloat16, device)
    ditfuse.unpatch(stock)
    assert [module for module in stock.modules() if "forward" in vars(module)] == []
    with on_kernels():
        with counting() as tally:
            expected = tensors_of(stock(**inputs))
        assert tally.fused == 0 and all(tensor.isfinite().all() for tensor in expected)
        assert_same_bits(tensors_of(model(**inputs)), expected)
        fused = ditfuse.report(model).fused
        again = pickle.loads(pickle.dumps(model))
        assert_same_bits(tensors_of(again(**inputs)), expected)
    assert ditfuse.report(again).fused == 2 * fused > 0
    assert ditfuse.report(model).reasons == {}


def test_a_pickled_block_runs_fused(device):
    block = pickle.loads(pickled("flux2-block")).to(device)
    stock = ditfuse.unpatch(pickle.loads(pickled("flux2"))).single_transformer_blocks[0].to(device)
    x, parameters = (torch.randn(shape).to(device).bfloat16() for shape in ((1, 4, 16), (1, 48)))
    with on_kernels():
        assert_same_bits(block(x, None, parameters), stock(x, None, parameters))
    assert ditfuse.report(block).fused == 5


def test_a_pickle_opens_where_nothing_was_imported():
    code = (
        "import lzma, pickle, sys\n"
        "model = pickle.loads(lzma.open(sys.argv[1]).read())\n"
        "print(sys.modules['ditfuse'].report(model).reasons)"
    )
    command = [sys.executable, "-c", code, FOLDER / "wan.pickle.xz"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "{}\n", result.stderr


def test_pickled_objects_and_functions(device):
    norm, rope, report, functions = pickle.loads(pickled("objects"))
    assert functions == {name: getattr(ditfuse, name) for name in functions}
    assert (report.fused, report.fallback) == (0, 0)
    assert (norm.kind, norm.eps, norm.rounding) == ("layer", 1e-5, "before_weight")
    assert (rope.pairing, rope.rotary_dim, rope.rounding) == ("half", 4, "addcmul")
    x = torch.randn(3, 2, 8)
    new_norm = ditfuse.Norm("layer", 1e-5, norm.weight, -norm.weight, "before_weight")
    new_rope = ditfuse.Rope(rope.cos, rope.sin, "half", 4, "addcmul")
    assert_same_bits(
        ditfuse.apply_rope(x, rope, norm=norm), ditfuse.apply_rope(x, new_rope, norm=new_norm)
    )


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the program was saved by torch 2.13")
@pytest.mark.cpu_only("the program was exported for a CPU")
def test_an_exported_program_runs_the_kernels():
    program = torch.export.load(FOLDER / "every_op.pt2")
    targets = {str(node.target) for node in program.graph.nodes}
    assert {f"ditfuse.{name}.default" for name in OPS} <= targets
    x, w = torch.randn(2, 3, 16), torch.randn(16)
    with backend("triton"):
        assert_same_bits(on_kernel(lambda: program.module()(x, w)), EveryOp()(x, w))


@pytest.mark.parametrize("name", OPS)
def test_a_schema_only_gains_arguments_with_defaults(name):
    old, new = torch._C.parse_schema(INTERFACE["schemas"][name]), getattr(torch.ops.ditfuse, name)
    assert new.default._schema.is_backward_compatible_with(old)


def test_a_signature_only_gains_optional_parameters():
    now = signatures()
    for name, released in INTERFACE["signatures"].items():
        assert now[name][: len(released)] == released, name
        assert not any(added.endswith("required") for added in now[name][len(released) :]), name


@pytest.mark.parametrize("page", ["architecture", "ops", "sglang"])
def test_the_manuals_examples_run(page, tmp_path):
    script = tmp_path / "page.py"  # A file, because recipes read their own source.
    script.write_text((FOLDER / f"manual_{page}.txt").read_text())
    assert "assert torch.equal" in script.read_text()
    runpy.run_path(str(script))
