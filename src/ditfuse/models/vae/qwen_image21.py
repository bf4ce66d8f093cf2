"""Qwen-Image 2.1's VAE: Wan 2.2's, with convolutions for a single frame."""

from diffusers.models.autoencoders import autoencoder_kl_qwenimage21 as stock

from ditfuse.models.vae.wan_architecture import family

FAMILY = family(stock, "QwenImage21", unpatchify="_unpatchify")
