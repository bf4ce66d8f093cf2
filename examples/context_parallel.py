"""One picture on several GPUs, with diffusers' context parallelism and a patched model.

torchrun --nproc-per-node 2 examples/context_parallel.py ID_OR_FOLDER "a fox in the snow"
"""

import os
import sys

import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, DiffusionPipeline

import ditfuse


def main(model: str, prompt: str) -> None:
    if not dist.is_initialized():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
    pipe = DiffusionPipeline.from_pretrained(model, dtype=torch.bfloat16).to("cuda")
    ditfuse.patch(pipe)
    config = ContextParallelConfig(ulysses_degree=dist.get_world_size())
    pipe.transformer.enable_parallelism(config=config)

    generator = torch.Generator().manual_seed(0)  # Every rank must start from the same noise.
    picture = pipe(prompt=prompt, num_inference_steps=4, generator=generator).images[0]
    if dist.get_rank() == 0:
        picture.save("picture.png")
        print(ditfuse.report(pipe))


if __name__ == "__main__":
    main(*sys.argv[1:])
