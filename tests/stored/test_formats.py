"""What each release offered, and what users stored with it, keeps working."""

import io
import json
import lzma
import pickle
import runpy
import subprocess
import sys

import pytest
import torch

import ditfuse
from ditfuse import stored
from ditfuse.patching.forwards import GRAPHS, MARK
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from ditfuse.samples.text_encoders import TEXT_ENCODERS
from tests.models.rig import on_kernels, tensors_of
from tests.stored.make import (
    FOLDERS,
    LATER_MODELS,
    MODELS,
    EveryOp,
    LaterOps,
    sample_of,
    signatures,
)
from tests.support.bits import assert_same_bits, on_kernel
from tests.support.pipeline import tiny_pipeline

either_format = pytest.mark.parametrize("number", FOLDERS)
DENOISERS = [(1, name) for name in (*MODELS, "flux2-with-hook-slots")] + [
    (2, name) for name in ("flux2", "wan", *LATER_MODELS)
]


def opened(number, name):
    return pickle.loads(lzma.decompress((FOLDERS[number] / f"{name}.pickle.xz").read_bytes()))


def interface(number):
    return json.loads((FOLDERS[number] / "interface.json").read_text())


def assert_fused_and_stored_again(number, name, device, call):
    model, stock = (opened(number, name).to(device) for _ in range(2))
    ditfuse.unpatch(stock)
    assert [module for module in stock.modules() if "forward" in vars(module)] == []
    with on_kernels():
        with counting() as tally:
            expected = tensors_of(call(stock))
        assert tally.fused == 0 and all(tensor.isfinite().all() for tensor in expected)
        assert_same_bits(tensors_of(call(model)), expected)
        fused = ditfuse.report(model).fused
        again = pickle.loads(pickle.dumps(model))
        assert_same_bits(tensors_of(call(again)), expected)
    assert ditfuse.report(again).fused == 2 * fused > 0
    assert ditfuse.report(model).reasons == {}


@pytest.mark.parametrize(("number", "name"), DENOISERS)
def test_a_pickled_denoiser_runs_fused_with_stocks_bits(device, number, name):
    sample = sample_of(name.removesuffix("-with-hook-slots"))
    inputs = sample.inputs(opened(number, name).to(device), torch.bfloat16, device)
    assert_fused_and_stored_again(number, name, device, lambda model: model(**inputs))


@pytest.mark.parametrize("name", ["flux2", "wan"])
def test_a_pickled_vae_runs_its_recipes(name):
    model, stock = opened(2, f"vae-{name}"), ditfuse.unpatch(opened(2, f"vae-{name}"))
    channels = getattr(model.config, "z_dim", None) or model.config.latent_channels
    latents = torch.randn(1, channels, *[1] * (name == "wan"), 2, 2).bfloat16()
    with torch.no_grad(), backend("torch"):
        assert_same_bits(model.decode(latents).sample, stock.decode(latents).sample)
    assert ditfuse.report(model).fallback > 10 and ditfuse.report(stock).fallback == 0


def test_a_pickled_text_encoder_keeps_its_graphs(device):
    model = opened(2, "text-t5")
    assert any(GRAPHS in vars(module) for module in model.modules())
    inputs = TEXT_ENCODERS["t5"].inputs(8, device)
    assert_fused_and_stored_again(2, "text-t5", device, lambda model: model(**inputs))


def test_a_pickle_keeps_its_loras_options_and_counts():
    model, report = opened(2, "flux2-lora-graphs"), opened(2, "objects")[2]
    stock = ditfuse.unpatch(opened(2, "flux2-lora-graphs"))
    for own in (model, pickle.loads(pickle.dumps(model))):
        assert not vars(own)[MARK].exact and GRAPHS in vars(own)
        assert ditfuse.report(own).reasons == report.reasons != {}
    inputs = sample_of("flux2").inputs(model, torch.bfloat16, "cpu")
    with torch.no_grad(), backend("torch"):
        assert_same_bits(model(**inputs), stock(**inputs))
    assert ditfuse.report(model).fallback > report.fallback
    assert any(reason.startswith("low_rank") for reason in report.reasons)


def test_a_pickled_pipeline_is_patched_in_every_part():
    tiny_pipeline()  # transformers returns hidden states only of a class that it has built once.
    pipeline, stock = opened(2, "pipeline"), ditfuse.unpatch(opened(2, "pipeline"))

    def picture(own):
        options = {"height": 32, "width": 32, "num_inference_steps": 1, "max_sequence_length": 8}
        return own(prompt="a fox", generator=torch.Generator().manual_seed(0), **options).images[0]

    with backend("torch"):
        assert picture(pipeline).tobytes() == picture(stock).tobytes()
    parts = ditfuse.report(pipeline).parts
    assert len(parts) == 4 and not any(
        " 0 fallbacks" in own or "not" in own for own in parts.values()
    )


@either_format
def test_a_pickled_block_runs_fused(device, number):
    block = opened(number, "flux2-block").to(device)
    stock = ditfuse.unpatch(opened(number, "flux2-block")).to(device)
    x, parameters = (torch.randn(shape).to(device).bfloat16() for shape in ((1, 4, 16), (1, 48)))
    with on_kernels():
        assert_same_bits(block(x, None, parameters), stock(x, None, parameters))
    assert (ditfuse.report(block).fused, ditfuse.report(stock).fused) == (4, 0)


@pytest.mark.parametrize("name", ["pipeline", "chrono-edit", "flux2-block"])
def test_a_new_pickle_names_one_function_of_ours(name):
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            names.add((module, name))
            return super().find_class(module, name)

    Noting(io.BytesIO(pickle.dumps(opened(2, name)))).load()
    assert {own for own in names if own[0].startswith("ditfuse")} == {("ditfuse", "_restore")}


def test_a_later_format_says_so(monkeypatch):
    data = pickle.dumps(opened(2, "flux2-block"))
    monkeypatch.setattr(stored, "FORMAT", 2)
    with pytest.raises(ValueError, match="format 3; upgrade ditfuse"):
        pickle.loads(data)


def test_pickles_open_where_nothing_was_imported():
    code = (
        "import lzma, pickle, sys\n"
        "for path in sys.argv[1:]:\n"
        "    model = pickle.loads(lzma.open(path).read())\n"
        "    print(sys.modules['ditfuse'].report(model).reasons)"
    )
    paths = FOLDERS[1] / "wan.pickle.xz", FOLDERS[2] / "chrono-edit.pickle.xz"
    result = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True)
    assert result.stdout == "{}\n{}\n", result.stderr


@either_format
def test_pickled_objects_and_functions(device, number):
    norm, rope, report, functions = opened(number, "objects")
    assert functions == {name: getattr(ditfuse, name) for name in functions}
    assert report.fused == 0 and (report.fallback > 0) == (number == 2) and str(report)
    assert (norm.kind, norm.eps, norm.rounding) == ("layer", 1e-5, "before_weight")
    assert norm.plus_one == (number == 2)
    assert (rope.pairing, rope.rotary_dim, rope.rounding) == ("half", 4, "addcmul")
    x, weight = torch.randn(3, 2, norm.weight.numel()), norm.weight
    new_norm = ditfuse.Norm("layer", 1e-5, weight, -weight, "before_weight", plus_one=number == 2)
    new_rope = ditfuse.Rope(rope.cos, rope.sin, "half", 4, "addcmul")
    assert_same_bits(
        ditfuse.apply_rope(x, rope, norm=norm), ditfuse.apply_rope(x, new_rope, norm=new_norm)
    )


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the programs were saved by torch 2.13")
@pytest.mark.cpu_only("the programs were exported for a CPU")
@either_format
def test_an_exported_program_runs_the_kernels(number):
    program = torch.export.load(FOLDERS[number] / "every_op.pt2")
    targets = {str(node.target) for node in program.graph.nodes}
    assert {f"ditfuse.{name}.default" for name in interface(number)["schemas"]} <= targets
    x, w = torch.randn(2, 3, 16), torch.randn(16)
    with backend("triton"):
        due = (EveryOp, LaterOps)[number - 1]()(x, w)
        assert_same_bits(on_kernel(lambda: program.module()(x, w)), due)


@either_format
def test_a_schema_only_gains_arguments_with_defaults(number):
    for name, schema in interface(number)["schemas"].items():
        new = getattr(torch.ops.ditfuse, name).default._schema
        assert new.is_backward_compatible_with(torch._C.parse_schema(schema)), name


@either_format
def test_a_signature_only_gains_optional_parameters(number):
    now = signatures()
    for name, released in interface(number)["signatures"].items():
        positional = [own for own in released if " POSITIONAL" in own]
        assert now[name][: len(positional)] == positional and set(released) <= set(now[name]), name
        assert not any(added.endswith("required") for added in {*now[name]} - {*released}), name


@pytest.mark.usefixtures("no_downloads")
@pytest.mark.parametrize(
    "page",
    [page for folder in FOLDERS.values() for page in sorted(folder.glob("manual_*.txt"))],
    ids=lambda page: f"{page.parent.name}-{page.stem}",
)
def test_the_manuals_examples_run(page):
    with backend("auto" if torch.cuda.is_available() else "torch"), counting() as counts:
        runpy.run_path(str(page), run_name="__main__")
    assert counts.fused + counts.fallback > 0
