"""Compares a stage with this build of PyTorch, once for each device and configuration."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ditfuse.runtime import choice
from ditfuse.runtime.call import Call, Probe

CAPTURING = "the self-check cannot run while a CUDA graph is captured; run one step before"

_verdicts: dict[tuple[Probe, torch.device], bool] = {}
_MOST_VERDICTS = 1024


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Equal in shape, dtype and every bit, except that any NaN matches any NaN."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    # Compared on the host: a GPU would first load a kernel for each of these operators.
    a, b = a.detach().cpu(), b.detach().cpu()
    if a.is_complex():
        a, b = (torch.view_as_real(z.resolve_conj()) for z in (a, b))
    if not a.is_floating_point():
        return torch.equal(a, b)
    a, b = a.double(), b.double()
    return bool((((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())).all())


def sample(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Rows of varied scale and offset, made without touching the global random state."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(rows, width + 2, generator=generator, device="cpu", dtype=torch.float32)
    return (noise[:, 2:] * noise[:, :1].exp() + noise[:, 1:2]).to(dtype).to(device)


def kernel_matches(call: Call) -> bool:
    """Whether the kernel has the reference's bits for a call with one result."""
    (expected,) = call.reference()
    out = expected.new_empty(expected.shape)
    plan = call.plan([out])
    if isinstance(plan, str) or plan.launch is None:
        return False
    tensors = [field for field in (*call, out) if isinstance(field, Tensor)]
    choice.bind(plan.launch, out.device)([tensor.data_ptr() for tensor in tensors])
    return same_bits(out, expected)


def passes(probe: Probe, device: torch.device) -> bool:
    verdict = _verdicts.get((probe, device))
    if verdict is None:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            verdict = probe.function(device, *probe.arguments)
        if len(_verdicts) >= _MOST_VERDICTS:
            _verdicts.clear()
        _verdicts[probe, device] = verdict
    return verdict


def first_failure(doubts: Iterable[Probe | str], device: torch.device) -> str | None:
    """Why the kernel may not have PyTorch's bits, if it may not."""
    for doubt in doubts:
        if isinstance(doubt, str):
            return doubt
        unchecked = (doubt, device) not in _verdicts
        if unchecked and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return CAPTURING
        if not passes(doubt, device):
            return f"the kernel's {doubt.stage} differs from this PyTorch's, so PyTorch computes it"
    return None
