"""Two forked processes in a gloo group."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def run_on_two_ranks(function, folder):
    """Calls `function(mesh)` in each, and raises what either raises."""

    def main(rank):
        dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=2, rank=rank)
        # diffusers gives each rank an accelerator, and a CPU counts none.
        with mock.patch("torch.accelerator.device_count", return_value=1):
            function(init_device_mesh("cpu", (1, 2), mesh_dim_names=("ring", "ulysses")))
        dist.barrier()

    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
