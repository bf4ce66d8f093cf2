"""Trains a LoRA on a patched FLUX.2 klein with accelerate and peft. Noise stands in for your data.

accelerate launch --mixed_precision bf16 examples/train_lora.py black-forest-labs/FLUX.2-klein-4B
"""

import sys

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from diffusers import DiffusionPipeline
from peft import LoraConfig

import ditfuse

SIDE, WORDS = 32, 64  # A picture of 512² pixels, and a short prompt.


def main(name: str, steps: str = "20") -> None:
    accelerator = Accelerator()
    model = DiffusionPipeline.from_pretrained(name, dtype=torch.bfloat16).transformer
    targets = ["to_q", "to_k", "to_v", "to_out.0", "to_qkv_mlp_proj"]
    model.requires_grad_(False).add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=targets))
    model.enable_gradient_checkpointing()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.float()

    ditfuse.patch(model)  # The one line.

    config, device = model.config, accelerator.device
    model, optimiser = accelerator.prepare(model.train(), torch.optim.AdamW(weights, 1e-4))
    options = {"dtype": torch.bfloat16, "device": device}
    latents = torch.randn(1, SIDE * SIDE, config.in_channels, **options)
    prompt = torch.randn(1, WORDS, config.joint_attention_dim, **options)
    places = torch.cartesian_prod(*(torch.arange(n, device=device) for n in (1, SIDE, SIDE, 1)))
    words = torch.cartesian_prod(*(torch.arange(n, device=device) for n in (1, 1, 1, WORDS)))
    for step in range(int(steps)):
        noise, sigma = torch.randn_like(latents), torch.rand(1, **options)
        noisy = (1 - sigma) * latents + sigma * noise
        velocity = model(noisy, prompt, sigma, img_ids=places, txt_ids=words).sample
        loss = F.mse_loss(velocity.float(), (noise - latents).float())
        accelerator.backward(loss)
        optimiser.step()
        optimiser.zero_grad()
        accelerator.print(f"step {step}: loss {loss.item():.4f}")
    accelerator.print(ditfuse.report(model))


if __name__ == "__main__":
    main(*sys.argv[1:])
