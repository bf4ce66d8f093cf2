"""The checks that every call gets, on every path, before anything is written."""

from collections.abc import Sequence

from torch import Tensor

from ditfuse.runtime import overlap
from ditfuse.runtime.call import Call, Result


def out_label(place: int, count: int) -> str:
    return "out" if count == 1 else f"out[{place}]"


def check_call(call: Call, outs: Sequence[Tensor | None]) -> list[Result]:
    """Checks all but addresses, and says what the call returns."""
    labels = [*call.labels()]
    named = [*zip(labels, call), *((out_label(i, len(outs)), out) for i, out in enumerate(outs))]
    for place, (label, tensor) in enumerate(named):
        if tensor is None and place > 0:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{label} is a {type(tensor).__name__}; expected a tensor")
        if tensor.device != call[0].device:
            raise ValueError(
                f"{label} is on {tensor.device}; expected {call[0].device}, like {labels[0]}"
            )
    results = call.check()
    for (label, out), result in zip(named[len(labels) :], results):
        if out is not None:
            check_out(label, out, result)
    return results


def check_out(label: str, out: Tensor, result: Result) -> None:
    if tuple(out.shape) != tuple(result.shape):
        raise ValueError(f"{label} has shape {list(out.shape)}; expected {list(result.shape)}")
    if out.dtype != result.dtype:
        raise TypeError(f"{label} has dtype {out.dtype}; expected {result.dtype}")


def check_memory(call: Call, outs: Sequence[Tensor | None], results: Sequence[Result]) -> None:
    """An output may coincide with certain inputs, and must be apart from everything else."""
    if hasattr(call, "unpacked"):  # The halves of a packed input count separately.
        call = call.unpacked()
    others = [(label, tensor) for label, tensor in zip(call.labels(), call) if tensor is not None]
    for place, (out, result) in enumerate(zip(outs, results)):
        if out is None:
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
