"""Makes the files in `format1/`. They stand for what users stored, so only that release may run it:

git worktree add ../release 836d463
PYTHONPATH=../release/src python tests/released/make_format1.py ../release
"""

import inspect
import json
import lzma
import pickle
import re
import sys
from pathlib import Path

import accelerate
import torch

import ditfuse
from ditfuse.compat import sglang

FOLDER = Path(__file__).parent / "format1"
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
    (FOLDER / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(value)))


def tiny_model(name):
    from ditfuse.cli.samples import SAMPLES

    family, changes = MODELS[name]
    model = SAMPLES[family].small().with_config(**changes).model(torch.bfloat16, "cpu")
    for parameter in model.parameters():  # Values that repeat compress well.
        parameter.data = parameter.data.flatten()[torch.arange(parameter.numel()) % 61].view_as(
            parameter
        )
    if name == "qwen-image":  # Its tables for 4,096 positions would be most of the file.
        rope = model.pos_embed
        rope.pos_freqs, rope.neg_freqs = rope.pos_freqs[:32].clone(), rope.neg_freqs[-32:].clone()
    return ditfuse.patch(model)


def main(release):
    assert Path(ditfuse.__file__).is_relative_to(release), "import the release, not this checkout"
    for name in MODELS:
        store(name, tiny_model(name))
    hooked = ditfuse.patch(tiny_model("flux2"), exact=False)
    accelerate.hooks.add_hook_to_module(hooked.transformer_blocks[0], accelerate.hooks.ModelHook())
    hooked.transformer_blocks[0].forward = hooked.transformer_blocks[0]._old_forward
    store("flux2-with-hook-slots", hooked)
    store("flux2-block", tiny_model("flux2").single_transformer_blocks[0])

    torch.manual_seed(0)
    x, w = torch.randn(2, 3, 16), torch.randn(16)
    functions = {name: getattr(ditfuse, name) for name in ditfuse.__all__}
    norm = ditfuse.Norm("layer", 1e-5, w, -w, "before_weight")
    rope = ditfuse.Rope(x[0, :, :2].clone(), x[1, :, :2].clone(), "half", 4, "addcmul")
    store("objects", (norm, rope, ditfuse.report(hooked), functions))
    program = torch.export.export(EveryOp(), (x, w))
    for node in program.graph.nodes:  # Traces would hold this machine's paths.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, FOLDER / "every_op.pt2")

    schemas = {name: str(getattr(torch.ops.ditfuse, name).default._schema) for name in OPS}
    interface = {"signatures": signatures(), "schemas": schemas}
    (FOLDER / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    for page in ("architecture", "ops", "sglang"):
        text = (release / "docs" / f"{page}.md").read_text()
        blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
        (FOLDER / f"manual_{page}.txt").write_text("\n".join(blocks))


OPS = (
    *("norm", "modulate", "gated_residual", "residual_modulate", "apply_rope", "qk_norm_rope"),
    *("swiglu", "geglu", "gelu", "strided_copy", "relayout", "slice_scatter", "tril"),
)

if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
