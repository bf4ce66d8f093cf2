import torch

from benchmarks.support.weights_case import on_each_model
from ditfuse.models.linear import casting  # noqa: F401  It ties this file to its recipes.

CASES = on_each_model(
    "fp8 storage",
    lambda model, _: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16),
)
