"""The head template: norm, rotate, store, for q and optionally k. It can copy v along.

A tile is `[tokens, heads, channels]`. Strides are (sample, token, head, channel). A program reads
its tables once and uses them for every head of both tensors.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.addressing import divide_index, load, store, within
from ditfuse.kernels.stages.arithmetic import add, fma, multiply
from ditfuse.kernels.stages.normalise import finish, statistics


@triton.jit
def tile_of(
    place: tl.tuple, channel: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """The program's share of a tensor with COUNT heads of WIDTH channels."""
    sample, token, head, present = place[0], place[1], place[2], place[3]
    coordinates = (sample[:, None, None], token[:, None, None], head[None, :, None])
    mask = present[:, None, None] & (coordinates[2] < COUNT) & (channel < WIDTH)[None, None, :]
    return coordinates, channel[None, None, :], mask


@triton.jit
def _read(
    operand: tl.tuple, place: tl.tuple, channel: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A table or weight. One that all heads share is read once, and broadcasts along them."""
    if COUNT > 1:
        return load(operand, tile_of(place, channel, COUNT, WIDTH))
    else:
        # Read with an axis less: otherwise Triton would move the whole tile to this layout.
        mask = place[3][:, None] & (channel < WIDTH)[None, :]
        tile = ((place[0][:, None], place[1][:, None], 0), channel[None, :], mask)
        return load(operand, tile)[:, None, :]


@triton.jit
def table_of(table: tl.tuple, place: tl.tuple, channel: tl.tensor, ROPE: tl.constexpr) -> tl.tensor:
    """One table entry for each channel."""
    if ROPE.compact:
        entry = tl.arange(0, channel.shape[0])
        entry = entry // 2 if ROPE.pairing == "adjacent" else entry % (ROPE.width // 2)
        return _read(table, place, entry, ROPE.heads, ROPE.width // 2)
    else:
        return _read(table, place, channel, ROPE.heads, ROPE.width)


@triton.jit
def parameter_of(
    operand: tl.tuple, place: tl.tuple, channel: tl.tensor, NORM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return _read(operand, place, channel, NORM.width // WIDTH, WIDTH)


@triton.jit
def is_first(CHANNELS: tl.constexpr, ROPE: tl.constexpr) -> tl.tensor:
    """Which channels are the first of their pairs."""
    DISTANCE: tl.constexpr = 1 if ROPE.pairing == "adjacent" else ROPE.width // 2
    return tl.arange(0, CHANNELS)[None, None, :] // DISTANCE % 2 == 0


@triton.jit
def signed(sin: tl.tensor, ROPE: tl.constexpr) -> tl.tensor:
    """Triton's `-sin` is 0 - sin, which loses a zero's sign."""
    return tl.where(is_first(sin.shape[2], ROPE), sin * -1.0, sin)


@triton.jit
def partners(x: tl.tensor, ROPE: tl.constexpr) -> tl.tensor:
    """For each channel, the other one of its pair."""
    DISTANCE: tl.constexpr = 1 if ROPE.pairing == "adjacent" else ROPE.width // 2
    if DISTANCE & (DISTANCE - 1) == 0:
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        bits = tl.reshape(bits, x.shape[0], x.shape[1], x.shape[2] // (2 * DISTANCE), 2, DISTANCE)
        others = tl.reshape(tl.sum(bits, 3, keep_dims=True) - bits, x.shape)
        return others.to(tl.float32, bitcast=True).to(x.dtype)
    else:
        source = (tl.arange(0, x.shape[2])[None, None, :] + DISTANCE) % (2 * DISTANCE)
        return tl.gather(x, tl.broadcast_to(source, x.shape), 2)


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, ROPE: tl.constexpr) -> tl.tensor:
    partner = partners(x, ROPE)
    if ROPE.rounding == "cast":
        cos, sin = cos.to(tl.float32).to(x.dtype), sin.to(tl.float32).to(x.dtype)
    sin = signed(sin, ROPE)
    if ROPE.rounding == "products" or ROPE.rounding == "cast":
        y = add(multiply(x, cos), multiply(partner, sin))
    else:
        x = x.to(tl.float32)
        y = fma(partner, sin, multiply(x, cos))
        if ROPE.rounding == "complex":
            first = fma(x, cos, multiply(partner.to(tl.float32), sin))
            y = tl.where(is_first(x.shape[2], ROPE), first, y)
    if ROPE.width < x.shape[2]:
        y = tl.where(tl.arange(0, x.shape[2])[None, None, :] < ROPE.width, y, x.to(y.dtype))
    return y


@triton.jit
def _normalise(
    x: tl.tensor,
    weight: "tl.tuple | None",
    bias: "tl.tuple | None",
    place: tl.tuple,
    channel: tl.tensor,
    numbers: tl.tuple,
    NORM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    if weight is not None:
        weight = parameter_of(weight, place, channel, NORM, WIDTH)
    if bias is not None:
        bias = parameter_of(bias, place, channel, NORM, WIDTH)
    mean, scale = statistics(x, numbers, NORM)
    return finish(x, mean, scale, weight, bias, NORM)


@triton.jit
def place_of(
    rows: tl.tensor, tokens: tl.tuple, COUNT: tl.constexpr, ROWS: tl.constexpr, HEADS: tl.constexpr
) -> tl.tuple:
    """This program's samples, tokens and heads, and which of its tokens exist."""
    BLOCKS: tl.constexpr = (COUNT + HEADS - 1) // HEADS
    program = tl.program_id(0).to(rows.dtype)
    row = (program // BLOCKS) * ROWS + tl.arange(0, ROWS)
    head = (program % BLOCKS) * HEADS + tl.arange(0, HEADS)
    sample, token = divide_index(row, tokens)
    return sample, token, head, within(row, rows)


@triton.jit
def head_kernel(
    q: tl.tuple,
    k: "tl.tuple | None",
    cos: "tl.tuple | None",
    sin: "tl.tuple | None",
    q_weight: "tl.tuple | None",
    q_bias: "tl.tuple | None",
    k_weight: "tl.tuple | None",
    k_bias: "tl.tuple | None",
    v: "tl.tuple | None",
    q_out: tl.tuple,
    k_out: "tl.tuple | None",
    v_out: "tl.tuple | None",
    rows: tl.tensor,
    tokens: tl.tuple,
    q_numbers: tl.tuple,
    k_numbers: tl.tuple,
    Q_NORM: tl.constexpr,
    K_NORM: tl.constexpr,
    ROPE: tl.constexpr,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    place = place_of(rows, tokens, max(Q_HEADS, K_HEADS), ROWS, HEADS)
    channel = tl.max_contiguous(tl.arange(0, PADDED), VECTOR)

    # Every load is issued before anything waits for one.
    q_tile = tile_of(place, channel, Q_HEADS, WIDTH)
    q_values = load(q, q_tile)
    if k is not None:
        k_tile = tile_of(place, channel, K_HEADS, WIDTH)
        k_values = load(k, k_tile)
    if v is not None:
        v_values = load(v, k_tile)
    if ROPE is not None:
        cos, sin = table_of(cos, place, channel, ROPE), table_of(sin, place, channel, ROPE)

    if v is not None:
        store(v_out, k_tile, v_values)

    if Q_NORM is not None:
        q_values = _normalise(q_values, q_weight, q_bias, place, channel, q_numbers, Q_NORM, WIDTH)
    if ROPE is not None:
        q_values = rotate(q_values, cos, sin, ROPE)
    store(q_out, q_tile, q_values)

    if k is not None:
        if K_NORM is not None:
            k_values = _normalise(
                k_values, k_weight, k_bias, place, channel, k_numbers, K_NORM, WIDTH
            )
        if ROPE is not None:
            k_values = rotate(k_values, cos, sin, ROPE)
        store(k_out, k_tile, k_values)
