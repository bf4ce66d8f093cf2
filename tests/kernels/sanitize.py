"""Runs every op at ragged sizes, for `make sanitize` to watch the kernels' memory accesses."""

import torch

from ditfuse.ops.row.modulate import modulate
from ditfuse.runtime.choice import backend
from tests.support.every_op import EVERY_OP

if __name__ == "__main__":
    with backend("triton"):
        for shape in ((3, 37, 72), (2, 5, 3840)):
            x = torch.randn(shape).bfloat16().cuda()
            weight = x[0, 0].clone()
            for op in EVERY_OP.values():
                op(x, weight)
            modulate(x, x[0].clone(), index=torch.full(shape[:2], 10**6).cuda())
    torch.cuda.synchronize()
