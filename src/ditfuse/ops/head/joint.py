"""Two calls of the head template whose results lie one after the other, as for joint attention."""

import functools
from collections import namedtuple
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ditfuse.ops.head.call import QK_NORM_ROPE, HeadCall
from ditfuse.ops.head.fields import HeadFields
from ditfuse.ops.head.plan import plan_heads
from ditfuse.runtime.call import Outs, Plan, Result, Shape, hints_of, tensors_of
from ditfuse.runtime.gradients import Derivative, InParts, Saved, needed
from ditfuse.runtime.launch import Launch, Launches
from ditfuse.runtime.operator import Fields, Operator
from ditfuse.runtime.trial import congruent

_SUFFIXES = "", "_second"


def _in_turn(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    both = [*first, *second]
    both[::2], both[1::2] = first, second
    return both


def joint_fields(first: Fields, second: Fields) -> Fields:
    """From two `head_fields`. Theirs alternate, so that a new one still comes last."""
    return (*_in_turn(first, second),)


def concatenated(first: Sequence[Any], second: Sequence[Any], head_major: bool) -> list[Tensor]:
    """Attention lays its gradients out as its inputs are, so these have stock's order of axes."""
    pairs = zip(first, second)
    if head_major:
        return [torch.cat([x.transpose(1, 2) for x in pair], 2).transpose(1, 2) for pair in pairs]
    return [torch.cat(pair, 1) for pair in pairs]


_hints = {name + own: hint for name, hint in hints_of(HeadFields).items() for own in _SUFFIXES}
_defaults = [*HeadFields._field_defaults.values()]
_Fields: Any = namedtuple("_Fields", _hints, defaults=_in_turn(_defaults, _defaults))  # type: ignore[misc]
_Fields.__annotations__ = _hints


class JointCall(_Fields):
    __slots__ = ()

    @property
    def parts(self) -> tuple[HeadCall, HeadCall]:
        return HeadCall._make(self[::2]), HeadCall._make(self[1::2])

    @property
    def lengths(self) -> list[int]:
        return [part.q.shape[1] for part in self.parts]

    @property
    def is_head_major(self) -> bool:
        return self.parts[0].head_major

    def labels(self) -> Sequence[str]:
        first, second = (part.labels() for part in self.parts)
        return _in_turn(first, [f"the second {label}" for label in second])

    def check(self) -> list[Result]:
        firsts, seconds = (part.check() for part in self.parts)
        if any(part.v is None or part.q.ndim != 4 for part in self.parts):
            raise ValueError("a stream is not of q, k and v; expected each as [B, S, H, d]")
        results = []
        for name, first, second in zip("qkv", firsts, seconds):
            (batch, tokens, *rest), (other, more, *others) = first.shape, second.shape
            if (batch, rest, first.dtype) != (other, others, second.dtype):
                raise ValueError(
                    f"the second {name} gives {second.dtype} {list(second.shape)}; expected "
                    f"{first.dtype} {list(first.shape)} but for the tokens"
                )
            (heads, size), length = rest, tokens + more
            by_head = heads * length * size, size, length * size, 1
            strides = by_head if self.is_head_major else None
            results.append(Result((batch, length, heads, size), first.dtype, (), strides))
        return results

    def reference(self) -> list[Tensor]:
        first, second = (part.reference() for part in self.parts)
        return concatenated(first, second, self.is_head_major)

    def plan(self, outs: Sequence[Tensor]) -> Plan:
        lengths = self.lengths
        buffers = zip(*(out.split_with_sizes(lengths, 1) for out in outs))
        places = count()
        inputs = [None if own is None else next(places) for own in tensors_of(self)]
        results = [next(places) for _ in outs]
        later = [(place, lengths[0] * y.stride(1) * y.itemsize) for place, y in zip(results, outs)]
        steps, doubts = list[tuple[Launch, Sequence[int]]](), list[Any]()
        for turn, (part, own) in enumerate(zip(self.parts, buffers)):
            plan = plan_heads(part, own)
            if isinstance(plan, str) or not isinstance(plan.launch, Launch):
                return Plan(None, in_parts=_in_parts)
            written = [next(places) for _ in outs] if turn else results
            steps.append((plan.launch, [*(i for i in inputs[turn::2] if i is not None), *written]))
            doubts += plan.doubts
        return Plan(Launches(steps, (), later), doubts, _in_parts, resizings=_resizings)

    def derivative(self, results: Sequence[Result]) -> Derivative | InParts:
        ways = [part._replace(v=None).derivative(results) for part in self.parts]
        found = [way for way in ways if isinstance(way, Derivative)]
        if len(found) < 2:
            return InParts(_in_parts)
        terms, saved = ["v", "v_second"], list[str | int | None]()
        for way, suffix in zip(found, _SUFFIXES):
            terms += [term + suffix for term in way.terms]
            saved += [f"{key}{suffix}" for key in way.saved if key]
        constants = [*{*found[0].constants} & {*found[1].constants}]
        constants += [2] * (not needed(*(part.v for part in self.parts)))
        backward = functools.partial(_backward, found, self.lengths)
        return Derivative(terms, saved, backward, constants)


def _backward(
    ways: list[Derivative], lengths: list[int], saved: Saved, *gradients: Tensor | None
) -> dict[str, Tensor | None]:
    pieces = [(None, None) if dy is None else dy.split_with_sizes(lengths, 1) for dy in gradients]
    terms: dict[str, Tensor | None] = {}
    for way, suffix, (*own, dv) in zip(ways, _SUFFIXES, zip(*pieces)):
        for place in way.constants:
            own[place] = None
        found = way.backward({key: saved.get(f"{key}{suffix}") for key in way.saved}, *own)
        terms |= {term + suffix: dx for term, dx in (*found.items(), ("v", dv))}
    return terms


def _in_parts(call: JointCall, outs: Outs) -> list[Tensor]:
    first, second = (
        [*QK_NORM_ROPE(own._replace(v=None), (None, None)), own.v] for own in call.parts
    )
    return concatenated(first, second, call.is_head_major)


def _resizings(call: JointCall, elements: int) -> Iterator[list[Shape | None]]:
    """Each stream gets half of the elements, by its number of tokens."""

    def shapes(part: HeadCall) -> list[Shape | None]:
        batch, tokens, heads, size = part.q.shape
        new = congruent(tokens, elements / 2 / (batch * heads * size)) if tokens > 1 else 1
        found = [None if own is None else [*own.shape] for own in tensors_of(part)]
        for shape in found:
            if shape and len(shape) > 1 and shape[axis := len(shape) > 2] == tokens:
                shape[axis] = new
        return [*found]

    yield _in_turn(*map(shapes, call.parts))


JOINT_NORM_ROPE = Operator("joint_norm_rope", JointCall, results=3)
