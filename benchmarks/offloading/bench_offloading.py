import functools

import torch

from benchmarks.models.bench_picture import draw
from benchmarks.support.offload_case import BudgetCase, WholeCase
from benchmarks.support.part_case import stepping
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.pipeline import klein

_KLEIN = functools.partial(klein, torch.bfloat16, "cuda"), draw
_WAN_14B = SAMPLES["wan"].with_config(num_attention_heads=40, num_layers=40, ffn_dim=13824)

CASES = [
    WholeCase("The klein picture under model offload", *_KLEIN),
    BudgetCase("The klein picture, 4 steps, 1024²", *_KLEIN, rounds=7, budgets=(4, 6, 8, 12)),
    BudgetCase("A FLUX.1 step, 1024²", *stepping(SAMPLES["flux"]), budgets=(6, 11, 16, 20, 24)),
    BudgetCase("A Qwen-Image step, 1024²", *stepping(SAMPLES["qwen-image"]), budgets=(24,)),
    BudgetCase("A Wan 14B step, 480p, 81 frames", *stepping(_WAN_14B), rounds=1, budgets=(12,)),
]
