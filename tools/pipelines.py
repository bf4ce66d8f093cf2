"""Counts diffusers' pipelines whose main parts are fused and faster, and rewrites their page."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.cases import ROOT, find_cases
from benchmarks.support.pages import filled, stored
from ditfuse.samples.autoencoders import AUTOENCODERS
from ditfuse.samples.denoisers import SAMPLES
from ditfuse.samples.relatives import RELATIVES
from ditfuse.samples.text_encoders import TEXT_ENCODERS

PAGE = Path(__file__).parents[1] / "docs/pipelines.md"
_MAIN_PART = re.compile(
    r"(transformer|unet|prior|decoder|vae|movq|vqvae|text_encoder|mllm|latent_upsampler)(_\d)?"
)
_HOLDS = {
    "Gemma2PreTrainedModel": "Gemma2Model",
    "Gemma3ForConditionalGeneration": "Gemma3TextModel",
    "LlamaForCausalLM": "LlamaModel",
    "LlavaForConditionalGeneration": "LlamaModel",
    "Mistral3ForConditionalGeneration": "MistralModel",
    "Qwen2_5_VLForConditionalGeneration": "Qwen2_5_VLTextModel",
    "Qwen3Model": "Qwen3ForCausalLM",
    "Qwen3VLForConditionalGeneration": "Qwen3VLTextModel",
    "Qwen3VLModel": "Qwen3VLTextModel",
}
"""Classes that encode a prompt with the layers of a tested one."""
_UNNAMED = {"z_image": "Qwen3Model"}
"""By folder, the text encoders that a signature gives only as `PreTrainedModel`."""
_TIMES = {"step": "step_ms", "part": "ms"}


class Pipeline(NamedTuple):
    folder: str
    name: str
    parts: set[str]
    """The classes of its main parts. Where it takes several, the first stands for them."""

    def left_as_stock(self) -> set[str]:
        samples = (SAMPLES, RELATIVES, AUTOENCODERS, TEXT_ENCODERS)
        tested = {sample.class_name for group in samples for sample in group.values()}
        # Other UNets than Stable Diffusion's have other blocks.
        if "AutoencoderKL" not in self.parts or "LatentUpscale" in self.name:
            tested.remove("UNet2DConditionModel")
        return self.outside(tested)

    def outside(self, classes: set[str]) -> set[str]:
        return {part for part in self.parts if _HOLDS.get(part, part) not in classes}


def faster_classes(figures: dict[str, Any]) -> set[str]:
    """Those that were timed, and in each such case had stock's bits and took less time."""
    verdicts = defaultdict(list)
    for _, case in find_cases([ROOT], ""):
        found, class_name = figures.get(case.name, {}), getattr(case, "class_name", "")
        if class_name and (time := _TIMES.get(found.get("kind"))):
            stock, ours = found["contenders"]["stock"], found["contenders"]["ditfuse"]
            verdicts[class_name].append(ours["same_bits"] and ours[time] < stock[time])
    return {name for name, own in verdicts.items() if all(own)}


def _parts(constructor: ast.FunctionDef, folder: str) -> Iterator[str]:
    for argument in constructor.args.args:
        if _MAIN_PART.fullmatch(argument.arg):
            hint = ast.unparse(argument.annotation) if argument.annotation else argument.arg
            # AnimateDiff converts whichever UNet it is given.
            name = "UNetMotionModel" if "UNetMotionModel" in hint else hint.partition(" | ")[0]
            yield _UNNAMED.get(folder, name) if name == "PreTrainedModel" else name


def pipelines() -> Iterator[Pipeline]:
    """They are read, not imported, since many need further packages."""
    root = Path(util.find_spec("diffusers").origin).parent / "pipelines"  # type: ignore[arg-type, union-attr]
    for file in sorted(root.glob("*/**/pipeline_*.py")):
        folder = file.relative_to(root).parts[0]
        classes = (own for own in ast.parse(file.read_text()).body if isinstance(own, ast.ClassDef))
        for cls in classes if folder != "deprecated" else ():
            is_current = not any("Deprecated" in ast.unparse(base) for base in cls.bases)
            for method in cls.body if is_current and cls.name.endswith("Pipeline") else ():
                if isinstance(method, ast.FunctionDef) and method.name == "__init__":
                    yield Pipeline(folder, cls.name, {*_parts(method, folder)})


def _listed(parts: Iterable[set[str]]) -> str:
    return ", ".join(f"`{part}`" for part in sorted(set().union(*parts)))


def page_text() -> str:
    found, faster = [*pipelines()], faster_classes(stored(PAGE.parent)["cases"])
    fused = [own for own in found if own.parts and not own.left_as_stock()]
    proven = [own for own in fused if not own.outside(faster)]
    rows = []
    for folder in dict.fromkeys(own.folder for own in fused):
        members = [own for own in found if own.folder == folder]
        counts = (sum(own in group for own in members) for group in (found, fused, proven))
        left = _listed(own.left_as_stock() for own in members)
        rows.append(f"| `{folder}` | {' | '.join(map(str, counts))} | {left} |")
    version, unproven = metadata.version("diffusers"), _listed(own.outside(faster) for own in fused)
    lines = [
        f"Of the {len(found)} current pipelines in diffusers {version}, {len(fused)} are fused, "
        f"and {len(proven)} are faster in each part."
        + f" No figure shows that for {unproven}."
        * bool(unproven),
        "",
        "| Folder in `diffusers.pipelines` | Pipelines | Fused | Faster | Parts without a recipe |",
        "| --- | --- | --- | --- | --- |",
    ]
    return filled(PAGE.read_text(), {"pipelines": "\n".join([*lines, *rows])})


if __name__ == "__main__":
    PAGE.write_text(text := page_text())
    print(next(line for line in text.splitlines() if line.startswith("Of the")))
