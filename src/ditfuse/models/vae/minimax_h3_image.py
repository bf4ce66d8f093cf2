"""MiniMax-H3's image VAE."""

from diffusers.models.autoencoders import autoencoder_kl_minimax_h3_image as stock

from ditfuse.models.vae.minimax_h3_architecture import family
from ditfuse.models.vae.minimax_h3_tiles import decode_picture
from ditfuse.patching.recipe import Recipe

_MODEL = "AutoencoderKLMiniMaxH3Image"
_JOINING = [f"{_MODEL}.{name}" for name in ("_split_tiles", "_blend", "_stitch_tiles")]
_decode = Recipe(stock, _MODEL, method="_decode", restates=_JOINING, reviewed="a1faf86b")

FAMILY = family(stock, "MiniMaxH3Image", _decode(decode_picture))
