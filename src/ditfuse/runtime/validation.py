"""The checks that every call gets, on every path, before anything is written."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ditfuse.runtime import overlap
from ditfuse.runtime.call import Call, Outs, Result, tensors_of


def out_label(place: int, count: int) -> str:
    return "out" if count == 1 else f"out[{place}]"


def check_call(call: Call, outs: Outs) -> list[Result]:
    """Checks all but addresses, and says what the call returns."""
    inputs = [*zip(call.labels(), tensors_of(call))]
    outputs = [(out_label(place, len(outs)), out) for place, out in enumerate(outs)]
    for place, (label, tensor) in enumerate(inputs + outputs):
        if tensor is None and place > 0:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{label} is a {type(tensor).__name__}; expected a tensor")
        if tensor.device != call[0].device:
            raise ValueError(
                f"{label} is on {tensor.device}; expected {call[0].device}, like {inputs[0][0]}"
            )
    results = call.check()
    for (label, out), result in zip(outputs, results):
        if out is not None:
            check_out(label, out, result)
    return results


def check_out(label: str, out: Tensor, result: Result) -> None:
    if tuple(out.shape) != tuple(result.shape):
        raise ValueError(f"{label} has shape {list(out.shape)}; expected {list(result.shape)}")
    if out.dtype != result.dtype:
        raise TypeError(f"{label} has dtype {out.dtype}; expected {result.dtype}")


def check_writable(outs: Outs) -> None:
    """PyTorch's own rule, which a kernel's write would get around."""
    for place, out in enumerate(outs):
        if out is not None and out.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError(
                "Inplace update to inference tensor outside InferenceMode is not allowed: "
                f"{out_label(place, len(outs))} was made in inference mode"
            )


def check_memory(call: Call, outs: Outs, results: Sequence[Result]) -> None:
    """An output may coincide with certain inputs, and must be apart from everything else."""
    check_writable(outs)
    if hasattr(call, "unpacked"):  # The halves of a packed input count separately.
        call = call.unpacked()
    inputs = zip(call.labels(), tensors_of(call))
    others = [(label, t) for label, t in inputs if t is not None and overlap.has_memory(t)]
    for place, (out, result) in enumerate(zip(outs, results)):
        if out is None or not overlap.has_memory(out):
            continue
        label = out_label(place, len(outs))
        if overlap.overlaps_itself(out):
            raise ValueError(
                f"{label} is expanded or overlaps itself (shape {list(out.shape)}, strides "
                f"{list(out.stride())}); expected each element at its own address"
            )
        for name, other in others:
            in_place = name in result.may_overwrite
            if not (in_place and overlap.same_elements(out, other)) and overlap.overlap(out, other):
                expected = f"separate memory, or {name} itself" if in_place else "separate memory"
                raise ValueError(f"{label} overlaps {name}; expected {expected}")
        others.append((label, out))


def check_everything(call: Call, outs: Outs) -> list[Result]:
    results = check_call(call, outs)
    check_memory(call, outs, results)
    return results
