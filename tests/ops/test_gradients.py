"""The ops' backward kernels against autograd, on the eager code that each op stands for."""

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from hypothesis import given
from hypothesis import strategies as st

from ditfuse.ops.activation import geglu, gelu, glu, silu, swiglu
from ditfuse.ops.head.qk_norm_rope import apply_rope, qk_norm_rope
from ditfuse.ops.norm import Norm
from ditfuse.ops.rope import Rope
from ditfuse.ops.row.modulate import gated_residual, modulate, residual_modulate
from ditfuse.ops.row.plain_norms import layer_norm, rms_norm
from ditfuse.runtime import trial
from ditfuse.runtime.choice import backend
from ditfuse.runtime.step import counting
from tests.support.bits import as_on_gpu, assert_same_bits
from tests.support.every_op import EVERY_OP, first
from tests.support.tensors import DTYPES, ROW_LAYOUTS, SEEDS, laid_out, maker, values

WIDTH = 256


def by_hand(x, weight):
    """diffusers' RMSNorm."""
    return (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * weight


def written_out(weight):
    return Norm("rms", 1e-6, weight, rounding="before_weight")


def norm(x):
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


def heads(x):
    return x.unflatten(-1, (2, -1))


def tables(x):
    angles = torch.randn(x.shape[1], WIDTH // 4, generator=torch.Generator().manual_seed(1))
    return angles.cos().to(x.device), angles.sin().to(x.device)


def full_tables(x):
    return [table.repeat_interleave(2, -1) for table in tables(x)]


def complex_rotation(x):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(*tables(x))[:, None]).flatten(3).to(x.dtype)


def _residual_then_norm(x, y, p, w):
    x = x + p * y
    return x, norm(x) * (1 + p.flip(0)) + w


# x and y are streams, p is a parameter for each sample, and w one for each channel.
PAIRS = {
    "layer_norm": (
        lambda x, y, p, w: layer_norm(x, w.detach(), eps=1e-6),
        lambda x, y, p, w: F.layer_norm(x, [WIDTH], w.detach(), eps=1e-6),
    ),
    "rms_norm": (
        lambda x, y, p, w: rms_norm(x, w.detach()),
        lambda x, y, p, w: F.rms_norm(x, [WIDTH], w.detach(), 1e-6),
    ),
    "modulate": (
        lambda x, y, p, w: modulate(x, p, w, norm=Norm("layer")),
        lambda x, y, p, w: norm(x) * (1 + p) + w,
    ),
    "modulate after a trained norm": (
        lambda x, y, p, w: modulate(x, p, norm=Norm("layer", weight=w)),
        lambda x, y, p, w: F.layer_norm(x, [WIDTH], w, eps=1e-6) * (1 + p),
    ),
    "modulate in fp32": (
        lambda x, y, p, w: modulate(x, p, w, norm=Norm("layer", rounding="fp32")),
        lambda x, y, p, w: (norm(x.float()) * (1 + p) + w).to(x.dtype),
    ),
    "modulate by a number": (
        lambda x, y, p, w: modulate(x, 0.3, y),
        lambda x, y, p, w: x * 1.3 + y,
    ),
    "modulate by a table": (
        lambda x, y, p, w: modulate(x, p, scale_table=w),
        lambda x, y, p, w: x * (1 + (p + w)),
    ),
    "a written-out norm beside a later use": (
        lambda x, y, p, w: x + modulate(x, p, norm=written_out(w)),
        lambda x, y, p, w: x + by_hand(x, w) * (1 + p),
    ),
    "gated_residual": (
        lambda x, y, p, w: gated_residual(x, y, p, update_norm=written_out(w)),
        lambda x, y, p, w: x + p * by_hand(y, w),
    ),
    "a clipped residual": (
        lambda x, y, p, w: gated_residual(x * 3e4, y, p * 3e4, clip=True),
        lambda x, y, p, w: (x * 3e4 + p * 3e4 * y).clip(
            *((-65504, 65504) if x.dtype == torch.float16 else (-torch.inf, torch.inf))
        ),
    ),
    "residual_modulate": (
        lambda x, y, p, w: residual_modulate(x, y, p, p.flip(0), w, norm=Norm("layer")),
        _residual_then_norm,
    ),
    "apply_rope": (
        lambda x, y, p, w: apply_rope(heads(x), Rope(*full_tables(x))),
        lambda x, y, p, w: apply_rotary_emb(heads(x), full_tables(x), sequence_dim=1),
    ),
    "qk_norm_rope": (
        lambda x, y, p, w: qk_norm_rope(
            heads(x),
            heads(y),
            q_norm=Norm("rms"),
            k_norm=written_out(w[: WIDTH // 2]),
            rope=Rope.from_complex(torch.complex(*tables(x))),
        ),
        lambda x, y, p, w: (
            complex_rotation(F.rms_norm(heads(x), [WIDTH // 2], eps=1e-6)),
            complex_rotation(by_hand(heads(y), w[: WIDTH // 2])),
        ),
    ),
    "swiglu": (lambda x, y, p, w: swiglu(x, y), lambda x, y, p, w: F.silu(x) * y),
    "packed swiglu": (
        lambda x, y, p, w: swiglu(x),
        lambda x, y, p, w: F.silu(x[..., : WIDTH // 2]) * x[..., WIDTH // 2 :],
    ),
    "geglu": (lambda x, y, p, w: geglu(x, y), lambda x, y, p, w: F.gelu(x) * y),
    "glu": (lambda x, y, p, w: glu(x, y), lambda x, y, p, w: torch.sigmoid(x) * y),
    "gelu": (
        lambda x, y, p, w: gelu(x, approximate="tanh"),
        lambda x, y, p, w: F.gelu(x, approximate="tanh"),
    ),
    "silu": (lambda x, y, p, w: silu(x), lambda x, y, p, w: F.silu(x)),
}


def gradients(function, operands, layout="dense", kind="normal"):
    """The results, and the gradient of each operand that gets one."""
    leaves = [x.detach().requires_grad_() if x.is_floating_point() else x for x in operands]
    with as_on_gpu():
        results = function(*leaves)
        results = results if isinstance(results, tuple) else (results,)
        with torch.random.fork_rng([]):
            torch.manual_seed(1)
            seeds = [laid_out(values(y.shape, y.dtype, y.device, kind), layout) for y in results]
        torch.autograd.backward(results, seeds)
    return results, {place: x.grad for place, x in enumerate(leaves) if x.grad is not None}


def operands_of(device, dtype, batch=2):
    make = maker(device, dtype)
    return make(batch, 9, WIDTH), make(batch, 9, WIDTH), make(batch, 1, WIDTH), make(WIDTH)


@pytest.mark.parametrize("name", PAIRS)
def test_autograds_bits(name, device, dtype, backward_launches):
    operands, (fused, eager) = operands_of(device, dtype), PAIRS[name]
    with backend("triton"):
        found = gradients(fused, operands)
    assert_same_bits(found, gradients(eager, operands))
    assert backward_launches


@pytest.mark.usefixtures("auto_has_kernels")
@pytest.mark.parametrize("name", ["residual_modulate", "qk_norm_rope", "packed swiglu", "geglu"])
def test_the_backward_kernels_pass_the_self_check(name, device):
    with counting() as tally:
        gradients(PAIRS[name][0], operands_of(device, torch.bfloat16))
    assert (tally.fused > 1, tally.reasons) == (True, {})


@pytest.mark.usefixtures("auto_has_kernels")
def test_a_trial_passes_over_a_head_size_that_the_weight_rules_out(device, monkeypatch):
    ways, make = trial._resizings, maker(device, torch.bfloat16)
    monkeypatch.setattr(trial, "_resizings", lambda *call: reversed([*ways(*call)]))

    def normed(x, w):
        return qk_norm_rope(heads(x), heads(x.detach()), q_norm=written_out(w))[0]

    operands = make(1, 9, WIDTH), make(WIDTH)
    with counting() as tally:
        found = gradients(normed, operands)
    assert_same_bits(found, gradients(lambda x, w: heads(by_hand(x, w)), operands))
    assert (tally.fused > 1, tally.reasons) == (True, {})


def assert_kernels_agree(function, operands, *options):
    with backend("triton"), counting() as tally:
        found = gradients(function, operands, *options)
    with backend("torch"):
        assert_same_bits(found, gradients(function, operands, *options))
    assert tally.fused > 1


@st.composite
def norms(draw, width):
    """A function of the weight, whose gradient only a norm that is written out gives."""
    kind = draw(st.sampled_from(["layer", "rms", "rms_by_mean"]))
    rounding = draw(st.sampled_from(["output", "before_weight", "fp32"]))
    weighted, biased, plus_one = draw(st.tuples(*[st.booleans()] * 3))
    trained = Norm(kind, rounding=rounding).by_mean

    def make(w):
        weight = (w if trained else w.detach()) if weighted else None
        return Norm(
            kind, 1e-6, weight, w.detach().flip(0) if biased else None, rounding, width, plus_one
        )

    return make


KINDS = st.sampled_from(["normal", "special", "outlier channels"])


@given(st.data(), SEEDS, DTYPES, DTYPES, ROW_LAYOUTS, KINDS, st.sampled_from([8, 96, 520, 1536]))
def test_any_rows(device, data, seed, dtype, other, layout, kind, width):
    torch.manual_seed(seed)
    make, shape = maker(device, dtype), (2, data.draw(st.sampled_from([1, 3, 9])), width)
    own, update_norm = (data.draw(st.none() | norms(width)) for _ in range(2))
    index = torch.randint(2, shape[:2], device=device) if data.draw(st.booleans()) else None
    addcmul = data.draw(st.booleans())

    def function(x, y, p, w):
        p = p if index is None else p[:, 0].detach()
        normed = {"norm": own and own(w), "update_norm": update_norm and update_norm(w * 2)}
        return residual_modulate(x, y, p, -p, p * 2, index=index, addcmul=addcmul, **normed)

    streams = [laid_out(values(shape, dtype, device, kind), layout) for _ in range(2)]
    operands = *streams, make(2, 1, width, dtype=other), make(width, dtype=other)
    assert_kernels_agree(function, operands, "padded" if layout == "padded" else "dense", kind)


@given(st.data(), SEEDS, DTYPES, DTYPES, ROW_LAYOUTS, KINDS, st.sampled_from([8, 64, 96, 128]))
def test_any_heads(device, data, seed, dtype, other, layout, kind, size):
    torch.manual_seed(seed)
    make, count = maker(device, dtype), data.draw(st.sampled_from([1, 3, 8]))
    width = data.draw(st.sampled_from([size, count * size]))
    own, turned = data.draw(st.none() | norms(width)), data.draw(st.sampled_from([size, size // 2]))
    rounding = data.draw(st.sampled_from(["products", "cast", "addcmul", "complex"]))
    entries = turned // (2 if rounding == "complex" or data.draw(st.booleans()) else 1)
    pairing = data.draw(st.sampled_from(["adjacent", "half"][: 2 - (rounding == "complex")]))
    rope = Rope(*make(2, 5, entries, dtype=other), pairing, turned, rounding)
    x = laid_out(values((2, 5, count, size), dtype, device, kind), layout)
    operands = x, make(width, dtype=other)
    assert_kernels_agree(
        lambda x, w: apply_rope(x, rope, norm=own and own(w)), operands, layout, kind
    )


@pytest.mark.parametrize("name", ["swiglu", "packed swiglu", "geglu", "glu", "gelu"])
@pytest.mark.parametrize("element", [torch.bfloat16, torch.float16])
def test_activations_at_every_value(name, element, device):
    x = torch.arange(2**16, device=device).short().view(element).view(1, -1, WIDTH)
    assert_kernels_agree(PAIRS[name][0], (x, x.flip(1), x, x), "dense", "special")


def test_a_transposed_gradient_keeps_its_layout_as_in_autograd(device):
    operands, (fused, eager) = operands_of(device, torch.float32), PAIRS["residual_modulate"]
    with backend("triton"), counting() as tally:
        found = gradients(fused, operands, "permuted")
    assert_same_bits(found, gradients(eager, operands, "permuted"))
    assert tally.reasons == {"row_backward: its gradient is transposed": 2}


def test_only_what_depends_on_a_gradient_needs_one(device):
    x, y, p, w = operands_of(device, torch.bfloat16)
    with backend("triton"):
        pair = residual_modulate(x, y, p, w.requires_grad_(), norm=Norm("layer"))
        both = qk_norm_rope(heads(x), heads(y.requires_grad_()), rope=Rope(*full_tables(x)))
    assert [own.requires_grad for own in (*pair, *both)] == [False, True, False, True]


def test_a_result_may_be_written_to_but_not_what_was_saved(device):
    x, y, p, _ = (own.requires_grad_() + 0 for own in operands_of(device, torch.bfloat16))
    for name in ("triton", "torch"):
        with backend(name):
            apply_rope(heads(x), Rope(*full_tables(x))).mul_(2).sum().backward()
    with backend("triton"):
        result = gated_residual(x, y, p)
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_scale_from_inference_mode_serves_as_in_eager(device):
    """Eager saves `1 + scale`, and autograd would refuse the scale itself."""
    x, _, p, _ = operands_of(device, torch.bfloat16)
    with torch.inference_mode():
        frozen = p.clone()
    (due,) = torch.autograd.grad(x.requires_grad_() * (1 + frozen), x, x)
    for scale in (p, frozen):
        with backend("triton"), counting() as tally:
            assert_same_bits(torch.autograd.grad(modulate(x, scale), x, x)[0], due)
        assert tally.fused == 2


@pytest.mark.parametrize("name", EVERY_OP)
def test_second_and_batched_derivatives(name, device):
    """float64 has no kernels, so there autograd follows the reference from the start."""
    x, w, found = torch.randn(2, 3, 32, device=device), torch.randn(32, device=device), []
    for dtype in (torch.float32, torch.float64):
        leaves = [own.to(dtype).detach().requires_grad_() for own in (x, w)]
        y = first(EVERY_OP[name](*leaves))
        seeds = torch.stack([y.detach().sin(), y.detach().cos()])
        options = {"retain_graph": True, "is_grads_batched": True}
        batched = torch.autograd.grad(y, leaves[0], seeds, **options)
        (dx,) = torch.autograd.grad(y.pow(3).sum(), leaves[0], create_graph=True)
        second = torch.autograd.grad(dx.square().sum(), leaves, materialize_grads=True)
        transformed = torch.func.grad(lambda x, w: first(EVERY_OP[name](x, w)).pow(3).sum())(
            *leaves
        )
        found.append([*batched, *second, transformed])
    for got, due in zip(*found):
        assert (got - due).norm() <= 1e-4 * due.norm()
