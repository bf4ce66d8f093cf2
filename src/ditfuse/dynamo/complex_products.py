"""Writes the complex product of a rotary embedding in real numbers, which Inductor can fuse.

Which products PyTorch fuses into its sums depends on its build, so each form is tried.
"""

import contextlib
import functools
from typing import Any

import torch
from torch import fx
from torch._inductor.inductor_prims import fma
from torch.fx.experimental.proxy_tensor import make_fx

from ditfuse.dynamo import nodes, pointwise
from ditfuse.dynamo.nodes import Caller, aten, is_call, value
from ditfuse.runtime import settings
from ditfuse.runtime.evidence import same_bits
from ditfuse.runtime.experiment import Postponed, experiment

MUL = aten.mul.Tensor

# The ways to round p·q + r·s.
_SUMS: tuple[Caller, ...] = (
    lambda call, p, q, r, s: call(fma, p, q, call(MUL, r, s)),
    lambda call, p, q, r, s: call(fma, r, s, call(MUL, p, q)),
    lambda call, p, q, r, s: call(aten.add.Tensor, call(MUL, p, q), call(MUL, r, s)),
)


def _product(call: Caller, pairs: Any, table: Any, real: Caller, imaginary: Caller) -> Any:
    """The pairs times the complex table, as pairs."""
    table = call(aten.view_as_real.default, table)
    dtype = torch.promote_types(value(pairs).dtype, value(table).dtype)
    wide = [call(aten._to_copy.default, x, dtype=dtype) for x in (pairs, table)]
    a, b, c, s = (call(aten.select.int, x, -1, part) for x in wide for part in (0, 1))
    parts = [real(call, a, c, call(MUL, b, -1), s), imaginary(call, a, s, b, c)]
    return call(aten.stack.default, parts, -1)


@experiment(settings.operators)
def eagers_sums(device: torch.device, *dtypes: torch.dtype) -> tuple[Caller, ...]:
    """The sums that give eager's real and imaginary part, for these real dtypes. Else fewer."""

    def forms(pairs: Any, table: Any) -> list[Any]:
        return [_product(nodes.call_now, pairs, table, s, s) for s in _SUMS]

    with pointwise.outside_the_trace():
        pairs, table = (
            pointwise.values_for(pointwise.Operand(place, dtype, device, True)).view(-1, 2)
            for place, dtype in enumerate(dtypes)
        )
        inputs = pairs, torch.complex(*table.unbind(1))
        expected = torch.view_as_real(torch.view_as_complex(pairs) * inputs[1])
        found = pointwise.by_inductor(make_fx(forms)(*inputs), inputs)(*inputs)
        exact = (
            [own for own, y in zip(_SUMS, found) if same_bits(y[:, part], expected[:, part])]
            for part in (0, 1)
        )
        return tuple(sums[0] for sums in exact if sums)


def _operands(result: fx.Node) -> tuple[Any, Any] | None:
    """The pairs and the table of `view_as_real(view_as_complex(pairs) * table)`."""
    product: Any = result.args[0]
    if not is_call(product, MUL) or len(product.users) > 1:
        return None
    numbers, table = product.args
    if not is_call(numbers, aten.view_as_complex.default):
        return None
    factor, device = value(table), value(result).device
    plain = isinstance(factor, torch.Tensor) and factor.is_complex() and not factor.is_conj()
    fits = plain and factor.dim() > 0 and factor.device == value(numbers).device == device
    return (numbers.args[0], table) if fits and pointwise.has_inductor(device) else None


def _laid_out_like(call: Caller, product: fx.Node, pairs: fx.Node) -> Any:
    """Eager's product has the layout of the pairs, such as that of transposed heads."""
    if value(pairs).is_contiguous() or value(pairs).shape != value(product).shape:
        return product
    like = call(aten.empty_like.default, pairs, dtype=value(product).dtype)
    return call(aten.copy.default, like, product)


def write_out(graph: fx.Graph) -> None:
    for result in graph.find_nodes(op="call_function", target=aten.view_as_real.default):
        if operands := _operands(result):
            dtypes = [value(operand).dtype.to_real() for operand in operands]
            sums: tuple[Caller, ...] = ()
            with contextlib.suppress(Postponed):
                sums = () if torch.half in dtypes else eagers_sums(value(result).device, *dtypes)
            if len(sums) == 2:
                call = functools.partial(nodes.call_before, result)
                product = _product(call, *operands, *sums)
                nodes.substitute(result, _laid_out_like(call, product, operands[0]))
