"""Qwen-Image's VAE, a copy of Wan's."""

from diffusers.models.autoencoders import autoencoder_kl_qwenimage as stock

from ditfuse.models.vae.wan_architecture import family

FAMILY = family(stock, "QwenImage")
