"""The VAE of Wan 2.1 and 2.2."""

from diffusers.models.autoencoders import autoencoder_kl_wan as stock

from ditfuse.models.vae.wan_architecture import family

FAMILY = family(stock, "Wan", unpatchify="unpatchify")
