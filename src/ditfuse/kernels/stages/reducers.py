"""Row statistics, added up in the order of PyTorch's CUDA kernels (docs/arithmetic.md).

Each takes fp32 `[rows, columns]`, where only the first WIDTH columns count, and returns
`[rows, 1]`. A lane here is one of PyTorch's threads, whichever of ours holds it. `tl.sum` is only
ever applied to an axis of size 2, where it has a single order.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.arithmetic import add, divide, fma

# PyTorch's norm kernels: 4 warps of 32 lanes, each lane taking 4 elements at a time.
WARP = tl.constexpr(32)
LANES = tl.constexpr(128)
SPAN = tl.constexpr(512)


@triton.jit
def cut(x: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """The consecutive pieces of SIZE columns."""
    if x.shape[1] <= SIZE:
        return (x,)
    else:
        left, right = tl.split(tl.permute(tl.reshape(x, x.shape[0], 2, x.shape[1] // 2), 0, 2, 1))
        return cut(left, SIZE) + cut(right, SIZE)


@triton.jit
def trimmed(x: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """A short row's number of lanes is read off its tile, so that must be no wider than needed."""
    if COLUMNS < SPAN:
        x = cut(x, COLUMNS)[0]
    return x


@triton.jit
def _deal(x: tl.tensor) -> tl.tuple:
    """The first, second, third and fourth element of each lane's vector."""
    even, odd = tl.split(tl.reshape(x, x.shape[0], x.shape[1] // 4, 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _pairs(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    return tl.reshape(x, x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE)


@triton.jit
def add_pairs(pairs: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.sum(pairs, 2), pairs.shape[0], pairs.shape[1] * pairs.shape[3])


@triton.jit
def unpair(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tuple:
    """The lower and the upper lane of each pair. Integer sums move the bits unchanged."""
    bits = _pairs(x, DISTANCE).to(tl.int32, bitcast=True)
    is_upper = tl.reshape(tl.arange(0, 2), 1, 1, 2, 1) == 1
    both = tl.sum(tl.join(tl.where(is_upper, 0, bits), tl.where(is_upper, bits, 0)), 2)
    lower, upper = tl.split(tl.reshape(both, x.shape[0], x.shape[1] // 2, 2))
    return lower.to(tl.float32, bitcast=True), upper.to(tl.float32, bitcast=True)


@triton.jit
def fold(x: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Halve each GROUP of lanes until one is left, then the groups in the same way."""
    if x.shape[1] == 1:
        return x
    elif GROUP == 1 or x.shape[1] < GROUP:
        return fold(x, x.shape[1])
    else:
        return fold(add_pairs(_pairs(x, GROUP // 2)), GROUP // 2)


@triton.jit
def _zero_padding(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if x.shape[1] > WIDTH:
        x = tl.where(tl.arange(0, x.shape[1])[None, :] < WIDTH, x, 0.0)
    return x


@triton.jit
def _per_column(total: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if WIDTH & (WIDTH - 1) == 0:  # The reciprocal is exact, and far cheaper.
        return total * (1.0 / WIDTH)
    else:
        return divide(total, WIDTH)


@triton.jit
def lane_totals(a: tl.tensor, b: "tl.tensor | None", WIDTH: tl.constexpr) -> tl.tensor:
    """Each lane's sum of a·b in PyTorch's norms. b has a factor for each row, or is None for a."""
    pieces = cut(a, SPAN)
    total = tl.full((a.shape[0], pieces[0].shape[1] // 4), 0.0, tl.float32)
    for piece in tl.static_range((WIDTH + SPAN - 1) // SPAN):
        elements = _deal(_zero_padding(pieces[piece], WIDTH - piece * SPAN))
        for element in tl.static_range(4):
            total = fma(elements[element], elements[element] if b is None else b, total)
    return total


@triton.jit
def fold_both(first: tl.tensor, second: tl.tensor) -> tl.tuple:
    """Two sums of `lane_totals`, for which the warps wait for each other only once."""
    ROWS: tl.constexpr = first.shape[0]
    both = tl.reshape(tl.permute(tl.join(first, second), 0, 2, 1), 2 * ROWS, first.shape[1])
    return tl.split(tl.reshape(fold(both, WARP), ROWS, 2))


@triton.jit
def for_each_sum(factors: tl.tensor) -> tl.tensor:
    """A tile with one value along each row, in the shape and layout of `lane_totals`."""
    return _deal(cut(factors, SPAN)[0])[0]


@triton.jit
def fused_mean_square(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """As inside `F.rms_norm`."""
    return _per_column(fold(lane_totals(x, None, WIDTH), WARP), WIDTH)


@triton.jit
def plain_total(
    x: tl.tensor,
    WIDTH: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """As inside `x.sum(-1)` and `x.mean(-1)`, whose tree depends on the shape."""
    STEP: tl.constexpr = THREADS * VECTOR
    pieces = cut(x, STEP)
    total = tl.full(pieces[0].shape, 0.0, tl.float32)
    for piece in tl.static_range((WIDTH + STEP - 1) // STEP):
        total = add(total, _zero_padding(pieces[piece], WIDTH - piece * STEP))
    if VECTOR == 4:
        even, odd = unpair(total, 1)  # Unlike `_deal`, this suits a lane spread over threads.
        first, third = unpair(even, 1)
        second, fourth = unpair(odd, 1)
        total = first + second + third + fourth
    return fold(total, GROUP)


@triton.jit
def _share(
    total: tl.tensor, taker: tl.tensor, TAKERS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """How many of `total` elements one of TAKERS gets, when they take SIZE each in turn."""
    total = tl.cast(total, tl.int32)
    last_turn = total % (TAKERS * SIZE) - taker * SIZE
    return total // (TAKERS * SIZE) * SIZE + tl.minimum(tl.maximum(last_turn, 0), SIZE)


@triton.jit
def _uneven_counts(
    PAIRS: tl.constexpr, WIDTH: tl.constexpr, DISTANCE: tl.constexpr, IN_WARP: tl.constexpr
) -> tl.tuple:
    """For each pair, the elements of its upper side, and both sides' shares of their sum."""
    pair = tl.arange(0, PAIRS)[None, :]
    SIZE: tl.constexpr = 4 if IN_WARP else 128  # Elements that a lane or a warp takes at a time.
    total = _share(WIDTH, pair // DISTANCE, 4, 128) if IN_WARP else WIDTH
    upper = _share(total, pair % DISTANCE + DISTANCE, 2 * DISTANCE, SIZE).to(tl.float32)
    if IN_WARP and WIDTH % 128 == 0:  # Warps differ, but a warp's lanes do not.
        return upper, 0.5, 0.5
    else:
        lower = _share(total, pair % DISTANCE, 2 * DISTANCE, SIZE).to(tl.float32)
        reciprocal = divide(1.0, tl.maximum(lower + upper, 1.0))
        return upper, lower * reciprocal, upper * reciprocal


@triton.jit
def _merge(
    mean: tl.tensor,
    squares: tl.tensor,
    WIDTH: tl.constexpr,
    DISTANCE: tl.constexpr,
    WEIGHTED: tl.constexpr,
    IN_WARP: tl.constexpr,
) -> tl.tuple:
    """Welford's merge of the lanes, or else the warps, that are DISTANCE apart."""
    if WIDTH % 512 == 0 or WIDTH & (WIDTH - 1) == 0:
        upper_count, lower_share, upper_share = WIDTH / mean.shape[1], 0.5, 0.5
    else:
        upper_count, lower_share, upper_share = _uneven_counts(
            mean.shape[1] // 2, WIDTH, DISTANCE, IN_WARP
        )
    lower, upper = unpair(mean, DISTANCE)
    gap = lower - upper
    squares = fma(gap * gap * upper_count, lower_share, add_pairs(_pairs(squares, DISTANCE)))
    if WEIGHTED:
        mean = fma(upper, upper_share, lower_share * lower)
    else:
        mean = fma(gap, lower_share, upper)
        if WIDTH < SPAN and WIDTH & (WIDTH - 1) != 0:  # Only then can the upper side be empty.
            mean = tl.where(upper_count == 0, lower, mean)
    return mean, squares


@triton.jit
def moments(
    x: tl.tensor, WIDTH: tl.constexpr, WEIGHTED: tl.constexpr, IDLE_WARPS: tl.constexpr
) -> tl.tuple:
    """Mean and variance, as inside `F.layer_norm`. `ops/orders.py` explains the two flags."""
    pieces = cut(x, SPAN)
    BUSY: tl.constexpr = pieces[0].shape[1] // 4
    mean = tl.full((x.shape[0], BUSY), 0.0, tl.float32)
    squares = mean
    for piece in tl.static_range((WIDTH + SPAN - 1) // SPAN):
        elements = _deal(pieces[piece])
        for element in tl.static_range(4):
            value = elements[element]
            if piece * SPAN + 4 * BUSY > WIDTH:  # For padding take the mean, which changes nothing.
                column = piece * SPAN + 4 * tl.arange(0, BUSY)[None, :] + element
                value = tl.where(column < WIDTH, value, mean)
            gap = value - mean
            mean = fma(gap, 1.0 / (4 * piece + element + 1), mean)
            squares = tl.fma(gap, value - mean, squares)

    # Lanes that a short row leaves idle still merge, which turns a huge mean into NaN.
    if BUSY < WARP:
        squares += mean * mean * 0.0
    for level in tl.static_range(5):
        if (WARP >> level) <= BUSY:
            mean, squares = _merge(
                mean, squares, WIDTH, WARP >> (level + 1), WEIGHTED, IN_WARP=True
            )
    if BUSY < LANES and IDLE_WARPS:
        squares += mean * mean * 0.0
    for level in tl.static_range(2):
        if (LANES >> level) <= BUSY:
            mean, squares = _merge(mean, squares, WIDTH, 2 >> level, WEIGHTED, IN_WARP=False)
    return mean, _per_column(squares, WIDTH)
