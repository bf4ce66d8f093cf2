from dataclasses import replace

from benchmarks.support import traffic_case
from benchmarks.support.traffic_case import TrafficCase
from ditfuse.samples.denoisers import SAMPLES

_KLEIN = replace(SAMPLES["flux2"], grid=(1, 32, 32))
_QWEN = replace(SAMPLES["qwen-image"], grid=(1, 32, 32))
CASES = [
    TrafficCase(
        "klein, 24 shapes",
        replace(_KLEIN, grid=(1, 28, 26)),
        traffic_case.shapes,
        warm_up=24,
        requests=48,
    ),
    TrafficCase(
        "Qwen-Image, a new prompt length each time",
        _QWEN,
        traffic_case.prompt_lengths,
        warm_up=34,
        requests=12,
    ),
    TrafficCase("klein, three LoRAs in turn", _KLEIN, traffic_case.loras_in_turn, loras=3),
    TrafficCase("klein, a LoRA scale for each request", _KLEIN, traffic_case.scales, loras=1),
]
