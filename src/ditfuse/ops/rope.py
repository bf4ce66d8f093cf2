"""`Rope`, the description of a rotary position embedding, and its reference."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ditfuse.ops.checks import at_least_float32, check_choice, check_float, check_tensor

_PAIRINGS = ("adjacent", "half")
_ROUNDINGS = ("products", "cast", "addcmul", "complex")


@dataclass(eq=False, slots=True)
class Rope:
    """Turns each pair of channels (a, b) into (a·cos - b·sin, b·cos + a·sin).

    The tables are `[S, w]`, `[B, S, w]` or `[B, S, H, w]`, and axes of size 1 broadcast. The first
    `rotary_dim` channels of a head turn (default: all); `w` is that number or half of it. `pairing`
    is `"adjacent"` (channels 2i and 2i + 1) or `"half"` (i and i + rotary_dim / 2).

    `rounding` names the eager code whose bits are wanted:

    - `"products"`: each product is rounded to the promoted dtype, then the sum.
    - `"cast"`: the same, after the tables are cast to the dtype of what they turn.
    - `"addcmul"`: in fp32, with the sine product added by `torch.addcmul`.
    - `"complex"`: in fp32, as a complex product. `from_complex` sets it.
    """

    cos: Tensor
    sin: Tensor
    pairing: str = "adjacent"
    rotary_dim: int | None = None
    rounding: str = "products"

    def __post_init__(self) -> None:
        if not (isinstance(self.cos, Tensor) and isinstance(self.sin, Tensor)):
            check_tensor("cos", self.cos)
            check_tensor("sin", self.sin)
        if self.pairing not in _PAIRINGS or self.rounding not in _ROUNDINGS:
            check_choice("pairing", self.pairing, _PAIRINGS)
            check_choice("rounding", self.rounding, _ROUNDINGS)

    @classmethod
    def from_complex(cls, freqs: Tensor, rotary_dim: int | None = None) -> "Rope":
        """The rotation of adjacent pairs by a complex table. The table is not copied."""
        check_tensor("freqs", freqs)
        if not freqs.is_complex():
            raise TypeError(f"freqs has dtype {freqs.dtype}; expected a complex dtype")
        cos, sin = torch.view_as_real(freqs.resolve_conj()).unbind(-1)
        return cls(cos, sin, "adjacent", rotary_dim, "complex")


def table_axes(table: Tensor) -> Tensor:
    """The table as `[B, S, H, w]`."""
    return table if table.dim() == 4 else table.unsqueeze(-2)[(None,) * (3 - table.dim())]


def rotary_width(rope: Rope, x: Tensor) -> int:
    return x.shape[-1] if rope.rotary_dim is None else rope.rotary_dim


def check_rope(rope: Rope, name: str, x: Tensor) -> None:
    cos, sin, width = rope.cos, rope.sin, rotary_width(rope, x)
    check_float("rope.cos", cos)
    if sin.dtype != cos.dtype:
        raise TypeError(f"rope.sin has dtype {sin.dtype}; expected {cos.dtype}, like rope.cos")
    if sin.shape != cos.shape:
        raise ValueError(
            f"rope.sin has shape {list(sin.shape)}; expected {list(cos.shape)}, like rope.cos"
        )
    if not 2 <= cos.dim() <= 4:
        raise ValueError(
            f"rope.cos has shape {list(cos.shape)}; expected [S, w], [B, S, w] or [B, S, H, w]"
        )
    if width % 2 or not 0 < width <= x.shape[-1]:
        source = f"{name} has head size" if rope.rotary_dim is None else "rope.rotary_dim is"
        raise ValueError(
            f"{source} {width}; expected an even width, from 2 to the head size {x.shape[-1]}"
        )
    *sizes, entries = table_axes(cos).shape
    widths = [width // 2] if rope.rounding == "complex" else [width // 2, width]
    if entries not in widths:
        raise ValueError(f"rope.cos has width {entries}; expected {' or '.join(map(str, widths))}")
    for axis, size, due in zip(("samples", "tokens", "heads"), sizes, (1, *x.shape)[-4:-1]):
        if size != due and size != 1:
            raise ValueError(f"rope.cos has {size} {axis}; expected {due}, like {name}, or 1")


def _halves(x: Tensor, pairing: str) -> Sequence[Tensor]:
    half = x.shape[-1] // 2
    return x.unflatten(-1, (half, 2)).unbind(-1) if pairing == "adjacent" else x.split(half, -1)


def _paired(a: Tensor, b: Tensor, pairing: str) -> Tensor:
    return torch.stack([a, b], -1 if pairing == "adjacent" else -2).flatten(-2)


def rotate(x: Tensor, rope: Rope) -> Tensor:
    """The reference, before the final rounding. Its gradient is that of the eager code too."""
    width, cos, sin = rotary_width(rope, x), table_axes(rope.cos), table_axes(rope.sin)
    if width < x.shape[-1]:
        turning, rest = x.split([width, x.shape[-1] - width], -1)
        y = rotate(turning, rope)
        return torch.cat([y, rest.to(y.dtype)], -1)
    if x.dim() == 3:
        cos, sin = cos[0], sin[0]
    if rope.rounding == "cast":
        cos, sin = cos.to(x.dtype), sin.to(x.dtype)
    elif rope.rounding != "products":
        wide = torch.promote_types(at_least_float32(cos).dtype, x.dtype)
        x, cos, sin = x.to(wide), cos.to(wide), sin.to(wide)
    a, b = _halves(x, rope.pairing)
    if cos.shape[-1] == width:
        partners = _paired(-b, a, rope.pairing)
        if rope.rounding == "addcmul":
            return torch.addcmul(x * cos, sin, partners)
        return x * cos + partners * sin
    if rope.rounding == "complex":
        pair = torch.view_as_real(torch.complex(a, b) * torch.complex(cos, sin)).unbind(-1)
    elif rope.rounding == "addcmul":
        pair = torch.addcmul(a * cos, -sin, b), torch.addcmul(b * cos, sin, a)
    else:
        pair = a * cos - b * sin, b * cos + a * sin
    return _paired(pair[0], pair[1], rope.pairing)
