import torch

from ditfuse.ops.block_formats import GGUF_FORMATS


def random_blocks(name, rows, blocks, scales=None):
    """Random bytes. `scales(count)` gives the fp16 fields, if they are not to be random too."""
    form = GGUF_FORMATS[name]
    data = torch.randint(256, (rows * blocks, form.size), dtype=torch.uint8)
    for at in (form.scale_at, form.minimum_at):
        if scales and at is not None:
            data[:, at : at + 2] = scales(len(data)).half()[:, None].view(torch.uint8)
    return data.view(rows, -1)
