"""Counts diffusers' pipelines whose main parts all have tested recipes, and rewrites their page."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path
from typing import NamedTuple

from benchmarks.support.pages import filled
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
        return {part for part in self.parts if _HOLDS.get(part, part) not in tested}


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


def page_text() -> str:
    folders = defaultdict(list)
    for pipeline in pipelines():
        folders[pipeline.folder].append(pipeline)
    rows, whole = [], 0
    for folder, members in folders.items():
        count = sum(bool(own.parts) and not own.left_as_stock() for own in members)
        left = sorted({part for own in members for part in own.left_as_stock()})
        whole += count
        if count:
            names = ", ".join(f"`{part}`" for part in left)
            rows.append(f"| `{folder}` | {count} of {len(members)} | {names} |")
    total, version = sum(map(len, folders.values())), metadata.version("diffusers")
    lines = [
        f"Of the {total} current pipelines in diffusers {version}, {whole} have a recipe for each.",
        "",
        "| Folder in `diffusers.pipelines` | Pipelines | What keeps the others out |",
        "| --- | --- | --- |",
    ]
    return filled(PAGE.read_text(), {"pipelines": "\n".join([*lines, *rows])})


if __name__ == "__main__":
    PAGE.write_text(text := page_text())
    print(next(line for line in text.splitlines() if line.startswith("Of the")))
