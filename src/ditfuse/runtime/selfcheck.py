"""Compares each compiled kernel with this build of PyTorch, before its first use on a device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ditfuse.runtime import choice, trial
from ditfuse.runtime.call import Call, Plan, Probe, tensors_of
from ditfuse.runtime.launch import variant

CAPTURING = "the self-check cannot run while a CUDA graph is captured; run one step before"
NO_MEMORY = "there was no memory for the self-check"

_verdicts: dict[tuple[Probe, torch.device], bool] = {}
_tried: dict[tuple[object, torch.device], int | None] = {}
"""For each kernel, on how many elements it had PyTorch's bits, or None if it did not."""


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Equal in shape, dtype and every bit, except that any NaN matches any NaN."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    a, b = (x.detach().to(a.device).resolve_conj().resolve_neg() for x in (a, b))
    if torch.equal(_bytes(a), _bytes(b)):
        return True
    if a.is_complex():
        a, b = torch.view_as_real(a), torch.view_as_real(b)
    if not a.is_floating_point():
        return False
    if a.element_size() == 1:
        a, b = a.float(), b.float()
    return torch.equal(*(_bytes(x.masked_fill(x.isnan(), torch.nan)) for x in (a, b)))


def sample(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Rows of varied scale and offset, made without touching the global random state."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(rows, width + 2, generator=generator, device="cpu", dtype=torch.float32)
    return (noise[:, 2:] * noise[:, :1].exp() + noise[:, 1:2]).to(dtype).to(device)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def unsettled(doubts: Iterable[Probe | str], device: torch.device) -> list[Probe]:
    return [d for d in doubts if isinstance(d, Probe) and (d, device) not in _verdicts]


def first_doubt(doubts: Iterable[Probe | str], device: torch.device) -> str | None:
    """Why a stage may not have PyTorch's bits, if one may not."""
    for doubt in doubts:
        if isinstance(doubt, str):
            return doubt
        if (doubt, device) not in _verdicts:
            if is_capturing(device):
                return CAPTURING
            _verdicts[doubt, device] = doubt.function(device, *doubt.arguments)
        if not _verdicts[doubt, device]:
            return f"the kernel's {doubt.stage} differs from this PyTorch's, so PyTorch computes it"
    return None


def _try(call: Call, outs: Sequence[Tensor], plan: Plan) -> int | None:
    """Runs the kernel and the reference on a stand-in, and gives an entry for `_tried`."""
    twin = trial.stand_in(call, outs, plan)
    run = choice.bind(twin.launch, call[0].device)
    addresses = [t.data_ptr() for t in (*tensors_of(twin.call), *twin.outs) if t is not None]
    for _ in trial.fillings(twin, plan.elementwise):
        run(addresses)
        if not all(map(same_bits, twin.outs, twin.call.reference())):
            return None
    return trial.elements(twin.outs)


def _kernel_failure(call: Call, outs: Sequence[Tensor], plan: Plan) -> str | None:
    assert plan.launch is not None
    key = variant(plan.launch), call[0].device
    tried = _tried.get(key, 0)
    # A kernel that could only be tried on a small call is tried again when a large one comes.
    if tried is not None and 4 * tried < min(trial.ELEMENTS, trial.elements(outs)):
        if is_capturing(call[0].device):
            return CAPTURING
        tried = _tried[key] = _try(call, outs, plan)
    if tried is None:
        return "the compiled kernel differs from this PyTorch's result, so it is not used"
    return None


def failure(call: Call, outs: Sequence[Tensor], plan: Plan) -> str | None:
    """Why the plan's launch may not have PyTorch's bits, if it may not."""
    device = call[0].device
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            return first_doubt(plan.doubts, device) or _kernel_failure(call, outs, plan)
    except torch.OutOfMemoryError:
        return NO_MEMORY
