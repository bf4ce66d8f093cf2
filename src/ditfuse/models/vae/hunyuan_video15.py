"""HunyuanVideo 1.5's VAE: HunyuanVideo's convolutions with Wan's norm."""

from typing import Any

from diffusers.models.autoencoders import autoencoder_kl_hunyuanvideo15 as stock

from ditfuse.models.vae import hunyuan_video, wan
from ditfuse.models.vae.blending import blends
from ditfuse.models.vae.layers import layer, through_each
from ditfuse.models.vae.maps import Map
from ditfuse.patching.family import Family


@layer(stock, "HunyuanVideo15ResnetBlock", reviewed="8e44b8bc")
def resnet_block(block: Any, x: Map) -> None:
    skip = x.branch()
    through_each(x, block.norm1, block.nonlinearity, block.conv1)
    through_each(x, block.norm2, block.nonlinearity, block.conv2)
    through_each(skip, block.conv_shortcut)
    x.add(skip)


norm = layer(stock, "HunyuanVideo15RMS_norm", reviewed="36f9aa05")(wan.norm)
convolution = layer(stock, "HunyuanVideo15CausalConv3d", reviewed="29b54132")(
    hunyuan_video.padded_convolution
)

FAMILY = Family([resnet_block, convolution, norm], blends(stock, "AutoencoderKLHunyuanVideo15", 5))
