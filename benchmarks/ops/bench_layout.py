from benchmarks.support.op_case import OpCase, Peer, noise
from ditfuse.ops.layout import heads_to_tokens, slice_scatter, strided_copy, tokens_to_heads, tril

CASES = [
    OpCase(
        "tokens to heads, 4608 × 24 × 128",
        lambda: [noise(1, 4608, 3072)],
        lambda x: tokens_to_heads(x, 24),
        lambda x: x.unflatten(-1, (24, 128)).transpose(1, 2).contiguous(),
    ),
    OpCase(
        "heads to tokens, 4608 × 24 × 128",
        lambda: [noise(1, 24, 4608, 128)],
        heads_to_tokens,
        lambda x: x.transpose(1, 2).flatten(2),
    ),
    OpCase(
        "strided copy of a column slice, 4608 × 3072",
        lambda: [noise(4608, 3 * 3072)[:, 3072:6144]],
        strided_copy,
        lambda x: x.contiguous(),
        keywords=lambda x: {"src": x, "out": x.new_empty(x.shape)},
    ),
    OpCase(
        "tril, 8192²",
        lambda: [noise(8192, 8192)],
        tril,
        lambda x: x.tril(),
        {"FlagGems": Peer("flag_gems:tril")},
        share_read=0.5,
    ),
    OpCase(
        "slice_scatter, half of 8192²",
        lambda: [noise(8192, 8192), noise(4096, 8192)],
        lambda x, src: slice_scatter(x, src, 0, 2048, 6144),
        lambda x, src: x.slice_scatter(src, 0, 2048, 6144),
        {"FlagGems": Peer("flag_gems:slice_scatter", lambda x, src: (x, src, 0, 2048, 6144))},
        share_read=2 / 3,
    ),
]
