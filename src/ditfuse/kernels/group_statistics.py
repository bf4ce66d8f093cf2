"""A group norm's statistics, in the order of PyTorch's CUDA kernels (docs/arithmetic.md).

Each of PyTorch's threads runs Welford's update over its share of a group: a chain. The first kernel
spreads all chains over the GPU, where PyTorch keeps a group's on one multiprocessor, and merges
those of each warp. The second merges the warps, and gives each channel the two coefficients of its
result. CHAINS describes the order.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.addressing import divide_index
from ditfuse.kernels.stages.arithmetic import (
    MOST_COUNTED,
    SMALL,
    add,
    divide,
    divide_by_count,
    fma,
    magnitude,
    quick_divide,
    rsqrt,
)


@triton.jit
def _offset(index: tl.tensor, CHAINS: tl.constexpr) -> tl.tensor:
    """Of a group's vector. A group lies in runs of vectors, `stride` apart."""
    return index // CHAINS.run * CHAINS.stride + index % CHAINS.run


@triton.jit
def _rows(x: tl.tensor) -> tl.tuple:
    """Parting neighbours first makes Triton give each thread a column, and in a single move."""
    if x.shape[0] == 1:
        return (x,)
    else:
        pairs = tl.permute(tl.reshape(x, x.shape[0] // 2, 2, x.shape[1]), 0, 2, 1)
        even, odd = tl.split(pairs)
        evens, odds, rows = _rows(even), _rows(odd), ()
        for pair in tl.static_range(len(evens)):
            rows += (evens[pair], odds[pair])
        return rows


@triton.jit
def _load_round(
    first: tl.tensor,
    index: tl.tensor,
    vectors: tl.tensor,
    STEPS: tl.constexpr,
    CHAINS: tl.constexpr,
) -> tl.tuple:
    """Each chain's element of the vector `index`, then its next, and so on. Absent ones are 0."""
    ahead = tl.arange(0, STEPS)[:, None] * CHAINS.threads
    if CHAINS.threads % CHAINS.run == 0:  # Then the steps become constant offsets.
        pointers = (first + _offset(index, CHAINS))[None, :] + _offset(ahead, CHAINS)
    else:
        pointers = first[None, :] + _offset(index[None, :] + ahead, CHAINS)
    pointers = pointers[:, :, None] + tl.arange(0, CHAINS.vector)[None, None, :]
    values = tl.load(pointers, (index[None, :] < vectors - ahead)[:, :, None], 0.0)
    return _rows(tl.reshape(tl.permute(values, 0, 2, 1), STEPS * CHAINS.vector, index.shape[0]))


@triton.jit
def _in_rounds(
    first: tl.tensor,
    lane: tl.tensor,
    length: tl.tensor,
    vectors: tl.tensor,
    STEPS: tl.constexpr,
    CHAINS: tl.constexpr,
) -> tl.tuple:
    """Each chain's mean and squares, and whether all quotients were exact.

    There are too few chains to hide the memory's latency. So aligned data is copied to shared
    memory three rounds ahead.
    """
    ROUND: tl.constexpr = STEPS * CHAINS.threads
    mean = tl.full(length.shape, 0.0, tl.float32)
    squares, count = mean, tl.full((), 0.0, tl.float32)
    least = magnitude(mean)
    for done in tl.range(0, tl.cdiv(vectors, ROUND), num_stages=4):
        values = _load_round(first, lane + done * ROUND, vectors, STEPS, CHAINS)
        for element in tl.static_range(len(values)):
            value, count = values[element].to(tl.float32), count + 1.0
            # Past a chain's end the gap is 0, without a choice that each step would wait for.
            gap = fma(mean, (count <= length).to(tl.float32) * -1.0, value)
            mean += divide_by_count(gap, count)
            squares = tl.fma(gap, value - mean, squares)
            least = tl.minimum(least, magnitude(gap))
    return mean, squares, (tl.min(least) >= SMALL) & (count <= MOST_COUNTED)


@triton.jit
def _step_by_step(
    first: tl.tensor, lane: tl.tensor, vectors: tl.tensor, CHAINS: tl.constexpr
) -> tl.tuple:
    """Each chain's mean and squares, with true divisions."""
    mean = tl.full((1, lane.shape[0]), 0.0, tl.float32)
    squares, count = mean, tl.full((), 0.0, tl.float32)
    for start in tl.range(0, vectors, CHAINS.threads):
        present = (start + lane < vectors)[None, :]
        pointers = (first + _offset(start + lane, CHAINS))[None, :]
        for element in tl.range(0, tl.constexpr(CHAINS.vector), loop_unroll_factor=1):
            value, count = tl.load(pointers + element, present).to(tl.float32), count + 1.0
            gap = value - mean
            mean = tl.where(present, mean + divide(gap, count), mean)
            squares = tl.where(present, tl.fma(gap, value - mean, squares), squares)
    return mean, squares


@triton.jit
def _merged(lower: tl.tuple, upper: tl.tuple) -> tl.tuple:
    """Welford's merge. An empty side is skipped, and only an upper one can be empty alone."""
    count = lower[2] + upper[2]
    gap, share = upper[0] - lower[0], quick_divide(upper[2], count)
    squares = fma(gap * gap * lower[2], share, lower[1] + upper[1])
    empty = upper[2] == 0.0
    return (
        tl.where(empty, lower[0], fma(gap, share, lower[0])),
        tl.where(empty, lower[1], squares),
        count,
    )


@triton.jit
def _halved(state: tl.tuple, DISTANCE: tl.constexpr) -> tl.tuple:
    """Merges the columns that are DISTANCE apart, then half that, and so on into column 0."""
    if DISTANCE == 0:
        return state
    else:
        column = tl.arange(0, state[0].shape[1])[None, :]
        upper = tl.broadcast_to(column ^ DISTANCE, state[0].shape)
        return _halved(_merged(state, [tl.gather(own, upper, 1) for own in state]), DISTANCE // 2)


@triton.jit
def chains_kernel(
    x: tl.tuple,
    states: tl.tuple,
    total: tl.tensor,
    groups: tl.tuple,
    vectors: tl.tensor,
    CHAINS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the mean, squares and count of each warp's chains, for all `total` groups.

    x's strides are those of a sample and a group.
    """
    chain = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, lane = chain // CHAINS.threads, (chain % CHAINS.threads).to(vectors.dtype)
    sample, group = divide_index(tl.minimum(row, total - 1), groups)
    first = x[0] + sample * x[1][0] + group * x[1][1]
    count = (tl.cdiv(vectors - lane, CHAINS.threads) * CHAINS.vector).to(tl.float32)[None, :]

    mean, squares, exact = _in_rounds(first, lane, count, vectors, STEPS, CHAINS)
    if not exact:
        mean, squares = _step_by_step(first, lane, vectors, CHAINS)

    WARPS: tl.constexpr = (BLOCK // CHAINS.warp, CHAINS.warp)
    state = _halved([tl.reshape(own, WARPS) for own in (mean, squares, count)], CHAINS.warp // 2)
    pointers = tl.reshape(states[0] + (chain // CHAINS.warp).to(tl.int64) * 3, WARPS)
    is_first = tl.reshape((row < total) & (chain % CHAINS.warp == 0), WARPS)
    for part in tl.static_range(3):
        tl.store(pointers + part, state[part], mask=is_first)


@triton.jit
def _load_state(pointers: tl.tensor) -> tl.tuple:
    return tl.load(pointers), tl.load(pointers + 1), tl.load(pointers + 2)


@triton.jit
def _rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE == "torch.bfloat16":
        x = x.to(tl.bfloat16)
    elif DTYPE == "torch.float16":
        x = x.to(tl.float16)
    return x.to(tl.float32)


@triton.jit
def coefficients_kernel(
    states: tl.tuple,
    weight: "tl.tuple | None",
    bias: "tl.tuple | None",
    scales: tl.tuple,
    shifts: tl.tuple,
    total: tl.tensor,
    groups: tl.tuple,
    blocks: tl.tuple,
    width: tl.tensor,
    eps: tl.tensor,
    CHAINS: tl.constexpr,
    ROUNDED_TO: tl.constexpr,
    CENTRED: tl.constexpr,
    BLOCKS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Each channel's a and b of a·x + b, or if CENTRED of (x - b)·a.

    A group's channels are cut into `blocks`, and there are `total` of those.
    """
    WARPS: tl.constexpr = CHAINS.threads // CHAINS.warp
    place = tl.minimum(tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None], total - 1)
    row, block = divide_index(place, blocks)
    own = block * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    channel, present = divide_index(row, groups)[1] * width + own, own < width
    factor, offset = 1.0, tl.full(own.shape, 0.0, tl.float32)
    if weight is not None:
        factor = tl.load(weight[0] + channel * weight[1][0], mask=present).to(tl.float32)
    if bias is not None:
        offset = tl.load(bias[0] + channel * bias[1][0], mask=present)

    first = states[0] + row.to(tl.int64) * (3 * WARPS)
    if CHAINS.warp == 1:
        state = _load_state(first)
        for chain in tl.range(1, WARPS, loop_unroll_factor=9):
            state = _merged(state, _load_state(first + 3 * chain))
    else:
        state = _halved(_load_state(first + 3 * tl.arange(0, WARPS)[None, :]), WARPS // 2)
        state = [tl.gather(part, tl.zeros(own.shape, tl.int32), 1) for part in state]
    mean, scale = state[0], rsqrt(divide(state[1], state[2]) + eps)
    a, b = _rounded(scale, ROUNDED_TO) * factor, _rounded(mean, ROUNDED_TO)
    if not CENTRED:
        b = add(a * -1.0 * b, offset)
    tl.store(scales[0] + row.to(tl.int64) * width + own, a, mask=present)
    tl.store(shifts[0] + row.to(tl.int64) * width + own, b, mask=present)
