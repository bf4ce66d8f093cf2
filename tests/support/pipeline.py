import torch

from ditfuse.samples.pipeline import klein


def tiny_pipeline():
    return klein(torch.bfloat16, "cpu", small=True)
