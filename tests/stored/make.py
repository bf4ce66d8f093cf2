"""Makes the files in `format2/`. They stand for what users stored, so only that release may run it:

git worktree add ../release 56645b4
PYTHONPATH=../release/src python tests/stored/make.py ../release

The files in `format1/` were made likewise from commit 836d463, by `make_format1.py` as of 56645b4.
"""

import inspect
import json
import lzma
import pickle
import re
import sys
from pathlib import Path

import torch

import ditfuse
from ditfuse.compat import sglang

FOLDERS = {number: Path(__file__).parent / f"format{number}" for number in (1, 2)}
PAGES = ("README", "docs/compile", "docs/diffusers", "docs/graphs", "docs/ops", "docs/sglang")
_HEADS = {"num_attention_heads": 1, "attention_head_dim": 16}
_AXES = (4, 6, 6)
_HUNYUAN = _HEADS | {"rope_axes_dim": _AXES, "pooled_projection_dim": 8}
# Each pickle's family, and the changes that make its small sample tiny.
MODELS = {
    "flux2": ("flux2", _HEADS | {"axes_dims_rope": (4, 4, 4, 4), "in_channels": 8}),
    "flux": ("flux", _HEADS | {"axes_dims_rope": _AXES, "pooled_projection_dim": 8}),
    "qwen-image": ("qwen-image", _HEADS | {"axes_dims_rope": _AXES}),
    "wan": ("wan", _HEADS | {"ffn_dim": 16}),
    "z-image": (
        "z-image",
        {"dim": 16, "n_heads": 1, "n_kv_heads": 1, "axes_dims": _AXES, "axes_lens": (64, 8, 8)},
    ),
    "sd3": (
        "sd3",
        _HEADS
        | {"caption_projection_dim": 16, "pooled_projection_dim": 8, "dual_attention_layers": (0,)},
    ),
    "hunyuan-video": ("hunyuan-video", _HUNYUAN),
    "hunyuan-video-i2v": ("hunyuan-video", _HUNYUAN | {"image_condition_type": "token_replace"}),
    "ltx2": (
        "ltx2",
        _HEADS
        | {"audio_num_attention_heads": 1, "audio_attention_head_dim": 16}
        | {"cross_attention_dim": 16, "audio_cross_attention_dim": 16},
    ),
}


LATER_MODELS = {
    "sdxl": ("sdxl", {}),
    "minimax-h3-image": ("minimax-h3-image", {}),
    "chrono-edit": ("chrono-edit", MODELS["wan"][1]),
}


class EveryOp(torch.nn.Module):
    """Names each of the released `torch.ops.ditfuse`."""

    def forward(self, x, w):
        heads, norm = x.unflatten(-1, (2, 8)), ditfuse.Norm("rms", weight=w)
        rope = ditfuse.Rope(x[..., :4], x[..., 4:8])
        return (
            ditfuse.layer_norm(x, w, w),
            ditfuse.modulate(x, w, 0.5, norm=norm),
            ditfuse.gated_residual(x, x, w),
            *ditfuse.residual_modulate(x, x, w, w, norm=norm, update_norm=norm),
            ditfuse.apply_rope(heads, rope),
            *ditfuse.qk_norm_rope(heads, heads, q_norm=norm, rope=rope),
            ditfuse.swiglu(x),
            ditfuse.geglu(x, w),
            ditfuse.gelu(x, approximate="tanh"),
            ditfuse.tokens_to_heads(x, 2),
            *torch.ops.ditfuse.strided_copy(x, "", 0),
            ditfuse.slice_scatter(x, x[:, :1], 1, -1),
            ditfuse.tril(x, 2),
        )


class LaterOps(EveryOp):
    """With the ops that format 2 has added."""

    def forward(self, x, w):
        ops, heads, maps = torch.ops.ditfuse, x.unflatten(-1, (2, 8)), x.view(1, 2, 6, 8)
        return (
            *super().forward(x, w),
            ditfuse.silu(x),
            ditfuse.glu(x),
            ditfuse.group_norm(maps, 2, activation="silu"),
            ditfuse.modulate(x, w, w, norm=ditfuse.Norm("rms", weight=w, plus_one=True)),
            *ops.qkv_norm_rope(heads, heads, v=heads),
            *ops.channel(maps, padding=[1, 1]),
            *ops.channel_with_sum(maps, None, maps, keeps_sum=True),
            *ops.low_rank(x, x[..., :4].contiguous(), w.outer(w[:4]), [4], [0.5]),
            *ops.dequantise(x.abs().to(torch.uint8), "e4m3fn", torch.float32),
            *ops.quantise(x, True, 0.0, 100.0),
        )


def signatures():
    """The parameters of each public name, as name, kind and default."""
    public = {f"ditfuse:{name}": getattr(ditfuse, name) for name in ditfuse.__all__}
    public |= {f"{sglang.__name__}:{name}": getattr(sglang, name) for name in sglang.__all__}
    public["ditfuse:Norm.of"] = ditfuse.Norm.of
    public["ditfuse:Rope.from_complex"] = ditfuse.Rope.from_complex
    return {
        name: [
            f"{p.name} {p.kind.name} {'required' if p.default is p.empty else repr(p.default)}"
            for p in inspect.signature(value).parameters.values()
        ]
        for name, value in public.items()
    }


def store(name, value):
    (FOLDERS[2] / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(value)))


def compressible(model):
    """Values that repeat compress well."""
    for weight in model.parameters():
        weight.data = weight.data.flatten()[torch.arange(weight.numel()) % 61].view_as(weight)
    return model


def sample_of(name):
    from ditfuse.samples.denoisers import SAMPLES
    from ditfuse.samples.relatives import RELATIVES

    family, changes = (MODELS | LATER_MODELS)[name]
    return (SAMPLES | RELATIVES)[family].small().with_config(**changes)


def tiny(sample):
    return compressible(sample.model(torch.bfloat16, "cpu"))


def store_models():
    from ditfuse.samples import autoencoders, linears, pipeline, text_encoders

    for name in ("flux2", "wan", *LATER_MODELS):
        store(name, ditfuse.patch(tiny(sample_of(name))))
    store("flux2-block", ditfuse.patch(tiny(sample_of("flux2"))).single_transformer_blocks[0])
    for name in ("flux2", "wan"):
        store(f"vae-{name}", ditfuse.patch(tiny(autoencoders.AUTOENCODERS[name].small())))
    store("text-t5", ditfuse.patch(tiny(text_encoders.TEXT_ENCODERS["t5"].small()), graphs=True))

    sample = sample_of("flux2")
    adapted = ditfuse.patch(tiny(sample), exact=False, graphs=True)
    linears.with_loras(adapted, linears.block_linears(adapted), 2, rank=4)
    with torch.no_grad(), ditfuse.backend("torch"):
        adapted(**sample.inputs(adapted, torch.bfloat16, "cpu"))
    store("flux2-lora-graphs", adapted)

    whole = pipeline.klein(torch.bfloat16, "cpu", small=True)
    for part in (whole.transformer, whole.vae, whole.text_encoder):
        compressible(part)
    store("pipeline", ditfuse.patch(whole, graphs=True))
    return ditfuse.report(adapted)


def main(release):
    from ditfuse.runtime.operator import OPERATORS

    assert Path(ditfuse.__file__).is_relative_to(release), "import the release, not this checkout"
    folder = FOLDERS[2]
    folder.mkdir(exist_ok=True)
    torch.manual_seed(0)
    report, x, w = store_models(), torch.randn(2, 3, 16), torch.randn(16)
    functions = {name: getattr(ditfuse, name) for name in ditfuse.__all__}
    norm = ditfuse.Norm("layer", 1e-5, w, -w, "before_weight", 16, plus_one=True)
    rope = ditfuse.Rope(x[0, :, :2].clone(), x[1, :, :2].clone(), "half", 4, "addcmul")
    store("objects", (norm, rope, report, functions))
    program = torch.export.export(LaterOps(), (x, w))
    for node in program.graph.nodes:  # Traces would hold this machine's paths.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, folder / "every_op.pt2")

    schemas = {op.name: str(op.registered._schema) for op in OPERATORS}
    interface = {"signatures": signatures(), "schemas": schemas}
    (folder / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    for page in PAGES:
        text = (release / f"{page}.md").read_text()
        blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        (folder / f"manual_{Path(page).name.lower()}.txt").write_text("\n".join(blocks))
    (folder / "manual_block.txt").write_text((release / "examples/block.py").read_text())


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
