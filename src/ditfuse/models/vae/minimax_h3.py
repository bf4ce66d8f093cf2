"""MiniMax-H3's video VAE."""

from diffusers.models.autoencoders import autoencoder_kl_minimax_h3 as stock

from ditfuse.models.vae.minimax_h3_architecture import family
from ditfuse.models.vae.minimax_h3_tiles import decode_video
from ditfuse.patching.recipe import Recipe

_MODEL = "AutoencoderKLMiniMaxH3"
_JOINING = ("_split_tiles", "_blend", "_stitch_tiles", "_decode_clip")
_decode = Recipe(
    stock,
    _MODEL,
    method="_decode",
    restates=[f"{_MODEL}.{name}" for name in _JOINING],
    reviewed="02a5b8cc",
)

FAMILY = family(stock, "MiniMaxH3Video", _decode(decode_video))
