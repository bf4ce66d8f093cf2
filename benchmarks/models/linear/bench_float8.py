from functools import partial
from typing import Any

from torchao import quantization

from benchmarks.support.weights_case import on_each_model
from ditfuse.models.linear import float8  # noqa: F401  It ties this file to its recipes.


def quantise(granularity: object, model: Any, names: list[str]) -> None:
    config = quantization.Float8DynamicActivationFloat8WeightConfig(
        granularity=granularity, set_inductor_config=False
    )
    quantization.quantize_(model, config, lambda _, name: name in names)


CASES = [
    *on_each_model("FP8 per row", partial(quantise, quantization.PerRow())),
    *on_each_model("FP8 per tensor", partial(quantise, quantization.PerTensor()))[:1],
]
