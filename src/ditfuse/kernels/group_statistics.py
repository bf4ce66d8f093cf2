"""A group norm's statistics, in the order of PyTorch's CUDA kernels (docs/arithmetic.md).

Each of PyTorch's threads runs Welford's update over its share of a group: a chain. The first kernel
spreads all chains over the GPU, where PyTorch keeps a group's on one multiprocessor. The second
merges them, and gives each channel the two coefficients of its result. CHAINS describes the order.
"""

import triton
import triton.language as tl

from ditfuse.kernels.stages.addressing import divide_index, prefetch
from ditfuse.kernels.stages.arithmetic import (
    SMALL,
    add,
    divide,
    fma,
    magnitude,
    quick_divide,
    rsqrt,
)
from ditfuse.kernels.stages.reducers import cut, unpair


@triton.jit
def _offset(index: tl.tensor, CHAINS: tl.constexpr) -> tl.tensor:
    """Of a group's vector. A group lies in runs of vectors, `stride` apart."""
    return index // CHAINS.run * CHAINS.stride + index % CHAINS.run


@triton.jit
def _pointers(
    first: tl.tensor, index: tl.tensor, STEPS: tl.constexpr, CHAINS: tl.constexpr
) -> tl.tensor:
    """`[steps, chains, vector]`, from the vectors `index` on."""
    ahead = tl.arange(0, STEPS)[:, None] * CHAINS.threads
    if CHAINS.threads % CHAINS.run == 0:  # Then the steps become constant offsets.
        pointers = first + _offset(index, CHAINS)
        if CHAINS.vector == 1:  # This gives each thread one chain. Unaligned loads never merge.
            pointers = tl.max_contiguous(pointers, 2)
        pointers = pointers[None, :] + _offset(ahead, CHAINS)
    else:
        pointers = first[None, :] + _offset(index[None, :] + ahead, CHAINS)
    return pointers[:, :, None] + tl.arange(0, CHAINS.vector)[None, None, :]


@triton.jit
def _ask_for(first: tl.tensor, index: tl.tensor, STEPS: tl.constexpr, CHAINS: tl.constexpr) -> None:
    """Prefetches a round. The chains that share 32 bytes each ask for other steps."""
    BITS: tl.constexpr = CHAINS.vector * first.dtype.element_ty.primitive_bitwidth
    for step in tl.static_range(0, STEPS, 256 // BITS):
        own = step + index % (256 // BITS)
        prefetch(first + _offset(index + own * CHAINS.threads, CHAINS))


@triton.jit
def _in_order(values: tl.tensor) -> tl.tuple:
    """Each chain's first element, then its second, and so on."""
    by_chain = tl.permute(values.to(tl.float32), 1, 0, 2)
    return cut(tl.reshape(by_chain, values.shape[1], values.shape[0] * values.shape[2]), 1)


@triton.jit
def _whole_rounds(
    first: tl.tensor, lane: tl.tensor, rounds: tl.tensor, STEPS: tl.constexpr, CHAINS: tl.constexpr
) -> tl.tuple:
    """Mean and squares after `rounds` of STEPS steps, and whether all quotients were exact.

    There are too few chains to hide the memory's latency, so each round loads the next one's data.
    The assembler moves those loads to the round's end, so the cache must have it by then.
    """
    ROUND: tl.constexpr = STEPS * CHAINS.threads
    mean = tl.full((lane.shape[0], 1), 0.0, tl.float32)
    squares, count = mean, tl.full((), 0.0, tl.float32)
    least = magnitude(mean)
    coming = tl.load(_pointers(first, lane, STEPS, CHAINS), rounds > 0)
    for done in tl.range(0, rounds):
        values = _in_order(coming)
        following = lane + tl.minimum(done + 1, rounds - 1) * ROUND
        coming = tl.load(_pointers(first, following, STEPS, CHAINS))
        _ask_for(first, lane + tl.minimum(done + 2, rounds - 1) * ROUND, STEPS, CHAINS)
        for element in tl.static_range(len(values)):
            count += 1.0
            gap = values[element] - mean
            mean += quick_divide(gap, count)
            squares = tl.fma(gap, values[element] - mean, squares)
            least = tl.minimum(least, magnitude(gap))
    return mean, squares, tl.min(least) >= SMALL


@triton.jit
def chains_kernel(
    x: tl.tuple,
    chains: tl.tuple,
    total: tl.tensor,
    groups: tl.tuple,
    vectors: tl.tensor,
    CHAINS: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the mean, squares and count of all `total` chains. x's strides: sample and group."""
    chain = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sample, group = divide_index(tl.minimum(chain, total - 1) // CHAINS.threads, groups)
    first = x[0] + sample * x[1][0] + group * x[1][1]
    lane = (chain % CHAINS.threads).to(vectors.dtype)

    rounds = vectors // (STEPS * CHAINS.threads)
    mean, squares, exact = _whole_rounds(first, lane, rounds, STEPS, CHAINS)
    steps = tl.where(exact, rounds * STEPS, 0)  # Otherwise the loop below starts over.
    mean, squares = tl.where(exact, mean, 0.0), tl.where(exact, squares, 0.0)
    count = tl.full(mean.shape, 0.0, tl.float32) + (steps * CHAINS.vector).to(tl.float32)
    for start in tl.range(steps * CHAINS.threads, vectors, CHAINS.threads):
        present = (start + lane < vectors)[:, None]
        pointers = (first + _offset(start + lane, CHAINS))[:, None]
        for element in tl.range(0, tl.constexpr(CHAINS.vector), loop_unroll_factor=1):
            value = tl.load(pointers + element, present).to(tl.float32)
            count = tl.where(present, count + 1.0, count)
            gap = value - mean
            mean = tl.where(present, mean + divide(gap, count), mean)
            squares = tl.where(present, tl.fma(gap, value - mean, squares), squares)

    states, exists = chains[0] + chain[:, None].to(tl.int64) * 3, chain[:, None] < total
    tl.store(states, mean, mask=exists)
    tl.store(states + 1, squares, mask=exists)
    tl.store(states + 2, count, mask=exists)


@triton.jit
def _merged(lower: tl.tuple, upper: tl.tuple) -> tl.tuple:
    """Welford's merge. An empty side is skipped, and only an upper one can be empty alone."""
    count = lower[2] + upper[2]
    gap, share = upper[0] - lower[0], divide(upper[2], count)
    squares = fma(gap * gap * lower[2], share, lower[1] + upper[1])
    empty = upper[2] == 0.0
    return (
        tl.where(empty, lower[0], fma(gap, share, lower[0])),
        tl.where(empty, lower[1], squares),
        count,
    )


@triton.jit
def _halved(state: tl.tuple, DISTANCE: tl.constexpr) -> tl.tuple:
    """Merges the chains that are DISTANCE apart, then half that, and so on."""
    if DISTANCE == 0:
        return state
    else:
        mean, squares = unpair(state[0], DISTANCE), unpair(state[1], DISTANCE)
        count = unpair(state[2], DISTANCE)
        merged = _merged((mean[0], squares[0], count[0]), (mean[1], squares[1], count[1]))
        return _halved(merged, DISTANCE // 2)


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
    chains: tl.tuple,
    weight: "tl.tuple | None",
    bias: "tl.tuple | None",
    scales: tl.tuple,
    shifts: tl.tuple,
    total: tl.tensor,
    groups: tl.tuple,
    width: tl.tensor,
    eps: tl.tensor,
    CHAINS: tl.constexpr,
    ROUNDED_TO: tl.constexpr,
    CENTRED: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """For each channel of all `total` groups, a and b of a·x + b, or if CENTRED of (x - b)·a."""
    group = tl.minimum(tl.program_id(0) * GROUPS + tl.arange(0, GROUPS), total - 1)[:, None]
    first = chains[0] + group.to(tl.int64) * (3 * CHAINS.threads)
    if CHAINS.one_by_one:
        state = _load_state(first)
        for chain in tl.range(1, CHAINS.threads):
            state = _merged(state, _load_state(first + 3 * chain))
    else:
        state = _load_state(first + 3 * tl.arange(0, CHAINS.threads)[None, :])
        state = _halved(_halved(state, 16), CHAINS.threads // 64)
    mean, scale = state[0], rsqrt(divide(state[1], state[2]) + eps)
    mean, scale = _rounded(mean, ROUNDED_TO), _rounded(scale, ROUNDED_TO)

    for start in tl.range(0, width, 32):
        own = start + tl.arange(0, 32)[None, :]
        channel, present = divide_index(group, groups)[1] * width + own, own < width
        a, b = tl.broadcast_to(scale, (GROUPS, 32)), tl.broadcast_to(mean, (GROUPS, 32))
        if weight is not None:
            a *= tl.load(weight[0] + channel * weight[1][0], mask=present).to(tl.float32)
        if not CENTRED:
            offset = tl.full(a.shape, 0.0, tl.float32)
            if bias is not None:
                offset = tl.load(bias[0] + channel * bias[1][0], mask=present)
            b = add(a * -1.0 * b, offset)
        tl.store(scales[0] + group.to(tl.int64) * width + own, a, mask=present)
        tl.store(shifts[0] + group.to(tl.int64) * width + own, b, mask=present)
