"""A VAE, a text encoder or a whole pipeline: stock, compiled and patched, interleaved."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.support import timing
from benchmarks.support.step_case import HOST_BOUND_ROUNDS, profile
from ditfuse.patching.patcher import patch
from ditfuse.patching.reporting import report
from ditfuse.runtime.evidence import same_bits
from ditfuse.samples.autoencoders import Autoencoder, Shape, noise
from ditfuse.samples.denoisers import Sample
from ditfuse.samples.text_encoders import TextEncoder


def sharing_weights(stock: Any) -> Any:
    parts = getattr(stock, "components", {"": stock}).values()
    weights = (p for part in parts if isinstance(part, torch.nn.Module) for p in part.parameters())
    return copy.deepcopy(stock, {id(weight): weight for weight in weights})


def stepping(sample: Sample) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """Builds a denoiser, and makes one step with it."""
    inputs: dict[str, Any] = {}

    def step(model: Any) -> Any:
        if not inputs:
            inputs.update(sample.inputs(model, torch.bfloat16, "cuda"))
        return model(**inputs)

    return functools.partial(sample.model, torch.bfloat16, "cuda"), step


def comparable(output: Any) -> list[Tensor]:
    return [
        leaf
        if isinstance(leaf, Tensor)
        else torch.frombuffer(bytearray(leaf.tobytes()), dtype=torch.uint8)
        for leaf in tree_leaves(output)
    ]


@dataclass
class PartCase:
    name: str
    build: Callable[[], Any]
    call: Callable[[Any], Any]
    compile: Callable[[Any], object] | None = None
    """Compiles it in place."""
    rounds: int = 7
    times_first_call: bool = False
    class_name: str = ""
    """That of its model, if it times one part on its own."""

    @property
    def compiled(self) -> bool:
        return self.compile is not None

    def contenders(self, compiled: bool) -> dict[str, Any]:
        models = {"stock": self.build()}
        if self.compile and compiled:
            self.compile(models.setdefault("compile", sharing_weights(models["stock"])))
        return models | {"ditfuse": patch(sharing_weights(models["stock"]))}

    def first_calls(self, names: list[str]) -> dict[str, float]:
        return timing.first_extras(self.calls(self.contenders("compile" in names)), names)

    def calls(self, models: dict[str, Any]) -> dict[str, timing.Thunk]:
        return {name: functools.partial(self.call, model) for name, model in models.items()}

    def fallbacks(self, models: dict[str, Any]) -> dict[str, int]:
        return report(models["ditfuse"]).reasons

    def run(self) -> dict[str, Any]:
        return self.measure(self.contenders(compiled=True))

    def measure(self, models: dict[str, Any]) -> dict[str, Any]:
        calls = self.calls(models)
        outputs = {name: comparable(call()) for name, call in calls.items()}
        outputs["ditfuse"] += comparable(calls["ditfuse"]())  # The first was partly PyTorch's.
        due = outputs["stock"]
        same = {name: all(map(same_bits, output, due * 2)) for name, output in outputs.items()}
        return {
            "kind": "part",
            "finite": all(bool(tensor.isfinite().all()) for tensor in due),
            "fallbacks": self.fallbacks(models),
            "contenders": {
                name: turns._asdict() | {"same_bits": same[name]}
                for name, turns in timing.in_turns(calls, self.rounds).items()
            },
        }

    def profiles(self) -> dict[str, dict[str, float]]:
        found = {}
        for name, call in self.calls(self.contenders(compiled=False)).items():
            call()
            found[name] = {
                key: value for key, value in profile(call).items() if key != "peak_bytes"
            }
        return found


def _vae_case(
    name: str,
    sample: Autoencoder,
    dtype: torch.dtype,
    shape: Shape,
    call: Callable[..., Any],
    **more: Any,
) -> PartCase:
    x = functools.cache(lambda: noise(shape, dtype, "cuda"))
    build = functools.partial(sample.model, dtype, "cuda")
    return PartCase(name, build, lambda vae: call(vae, x()), class_name=sample.class_name, **more)


def compile_decoder(vae: Any) -> None:
    if vae._repeated_blocks:
        vae.compile_repeated_blocks(dynamic=False)
    else:
        vae.decoder.compile(dynamic=False)


def decoding(
    size: str, sample: Autoencoder, dtype: torch.dtype = torch.bfloat16, **more: Any
) -> PartCase:
    name, shape = f"{sample.title}, decode {size}", sample.latent_shape
    return _vae_case(name, sample, dtype, shape, lambda vae, z: vae.decode(z).sample, **more)


def encoding(size: str, sample: Autoencoder, **more: Any) -> PartCase:
    def encode(vae: Any, x: Tensor) -> Tensor:
        return vae.encode(x).latent_dist.parameters

    name = f"{sample.title}, encode {size}"
    return _vae_case(name, sample, torch.bfloat16, sample.pixel_shape, encode, **more)


@dataclass
class ScaleCase:
    """A patched decode at the sample's size, and at ten times its pixels or frames."""

    name: str
    sample: Autoencoder
    tenfold: Shape
    """The latents' frames, if they have any, height and width."""
    warm_up: bool = True
    """More frames bring no new shapes, and so need none."""

    def run(self) -> dict[str, Any]:
        vae, shape = patch(self.sample.model(torch.bfloat16, "cuda")), self.sample.latent_shape
        times = []
        for size in (shape[1:], self.tenfold):
            decode = functools.partial(vae.decode, noise((shape[0], *size), torch.bfloat16, "cuda"))
            if self.warm_up or not times:
                decode()
            times.append(timing.in_turns({"": decode}, rounds=3)[""].ms)
        return {"kind": "scale", "ms": times}


def prompting(sample: TextEncoder, **options: Any) -> PartCase:
    inputs = functools.cache(lambda: sample.inputs(sample.tokens, "cuda") | options)
    return PartCase(
        f"{sample.title}, {sample.tokens} tokens",
        lambda: sample.model(torch.bfloat16, "cuda"),
        lambda model: model(**inputs(), return_dict=False),
        rounds=HOST_BOUND_ROUNDS,
        class_name=sample.class_name,
    )
