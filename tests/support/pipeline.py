import torch

from ditfuse.samples.pipeline import klein


def tiny_pipeline():
    return klein(torch.bfloat16, "cpu", small=True)


def draw(pipeline):
    """The bytes of a seeded picture."""
    pipeline.set_progress_bar_config(disable=True)
    size = {"height": 32, "width": 32, "num_inference_steps": 3, "max_sequence_length": 16}
    options = {"generator": torch.Generator().manual_seed(0), "text_encoder_out_layers": (1, 2, 3)}
    return pipeline(prompt="a fox", **size, **options).images[0].tobytes()
