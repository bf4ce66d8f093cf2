import functools
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.support import timing
from ditfuse.ops.block_formats import FORMATS
from ditfuse.ops.dequantise import DEQUANTISE

ROWS, WIDTH = 18432, 3072


@dataclass
class FormatCase:
    name: str

    def run(self) -> dict[str, Any]:
        form = FORMATS[self.name]
        shape = ROWS, WIDTH // form.values * form.size
        moved = ROWS * (shape[1] + 2 * WIDTH)
        weights = torch.randint(
            256, (timing.rotations(moved), *shape), dtype=torch.uint8, device="cuda"
        )
        calls = [
            functools.partial(DEQUANTISE, (w, self.name, torch.bfloat16), (None,)) for w in weights
        ]
        return {
            "kind": "format",
            "device_us": timing.device_time(calls),
            "copy_us": timing.copy_time(moved),
        }


CASES = [FormatCase(name) for name in FORMATS]
