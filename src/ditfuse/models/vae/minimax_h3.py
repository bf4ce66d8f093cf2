"""MiniMax-H3's video VAE."""

from diffusers.models.autoencoders import autoencoder_kl_minimax_h3 as stock

from ditfuse.models.vae.minimax_h3_architecture import family
from ditfuse.models.vae.minimax_h3_tiles import decode_clips, decode_tiles
from ditfuse.patching.recipe import Recipe

_MODEL = "AutoencoderKLMiniMaxH3"
_JOINING = [f"{_MODEL}.{name}" for name in ("_split_tiles", "_blend", "_stitch_tiles")]
_clips = Recipe(
    stock,
    _MODEL,
    method="_decode",
    restates=[*_JOINING, f"{_MODEL}._decode_clip"],
    reviewed="02a5b8cc",
)
_tiles = Recipe(stock, _MODEL, method="_decode_clip", restates=_JOINING, reviewed="9923cae0")

FAMILY = family(stock, "MiniMaxH3Video", [_clips(decode_clips), _tiles(decode_tiles)])
