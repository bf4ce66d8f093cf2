"""How quantised weights lie in memory: GGUF's blocks, and plain fp8."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Field:
    """Integers of `bits` bits, from the byte `at` on.

    The first `run` of them take the lowest bits of as many bytes. The next `run` take the next bits
    of the same bytes, and so on until those are full.
    """

    at: int
    bits: int
    run: int


@dataclass(frozen=True)
class BlockFormat:
    """`values` weights in `size` bytes. Each is scale·(q − zero) + minimum, in fp16 steps.

    q has its `low` bits and above them its `high` ones. A whole byte is signed.
    """

    values: int
    size: int
    low: Field
    high: Field | None = None
    zero: int = 0
    scale_at: int = 0
    minimum_at: int | None = None
    scales: str = ""
    """How each `group` of values has factors for the scale and minimum, which is then subtracted.

    "signed" is a byte for the scale. "nibbles" is 4 bits for each. "split" is 6 bits less 32 for
    the scale, in two fields. "paired" is 6 bits for each, with the last four pairs' top bits in the
    bytes of the first four.
    """
    scales_at: int = 0
    group: int = 16
    scale_low: Field = Field(0, 4, 8)
    scale_high: Field = Field(8, 2, 4)
    fp8: str = ""
    """The bytes are floats of this format, and nothing scales them."""


# fmt: off
GGUF_FORMATS = {
    "Q8_0": BlockFormat(32, 34, Field(2, 8, 32), zero=128),
    "Q5_1": BlockFormat(32, 24, Field(8, 4, 16), Field(4, 1, 1), minimum_at=2),
    "Q5_0": BlockFormat(32, 22, Field(6, 4, 16), Field(2, 1, 1), zero=16),
    "Q4_1": BlockFormat(32, 20, Field(4, 4, 16), minimum_at=2),
    "Q4_0": BlockFormat(32, 18, Field(2, 4, 16), zero=8),
    "Q6_K": BlockFormat(256, 210, Field(0, 4, 64), Field(128, 2, 32), zero=32,
                        scale_at=208, scales="signed", scales_at=192),
    "Q5_K": BlockFormat(256, 176, Field(48, 4, 32), Field(16, 1, 32),
                        minimum_at=2, scales="paired", scales_at=4, group=32),
    "Q4_K": BlockFormat(256, 144, Field(16, 4, 32),
                        minimum_at=2, scales="paired", scales_at=4, group=32),
    "Q3_K": BlockFormat(256, 110, Field(32, 2, 32), Field(0, 1, 32), zero=4,
                        scale_at=108, scales="split", scales_at=96),
    "Q2_K": BlockFormat(256, 84, Field(16, 2, 32),
                        scale_at=80, minimum_at=82, scales="nibbles"),
}
# fmt: on
FORMATS = GGUF_FORMATS | {
    name: BlockFormat(8, 8, Field(0, 8, 8), fp8=name) for name in ("e4m3fn", "e5m2")
}
