"""DC-AE, the autoencoder of Sana. Its attention blocks and shuffles run as stock."""

from typing import Any

from diffusers.models.autoencoders import autoencoder_dc as stock

from ditfuse.models.vae.blending import blends
from ditfuse.models.vae.blocks import through_rms_norm
from ditfuse.models.vae.layers import layer, through, through_each
from ditfuse.models.vae.maps import Map
from ditfuse.patching.family import Family


@layer(stock, "ResBlock", reviewed="2a3352ac")
def resnet_block(block: Any, x: Map) -> None:
    skip = x.branch()
    through_each(x, block.conv1, block.nonlinearity, block.conv2)
    (through_rms_norm if block.norm_type == "rms_norm" else through)(block.norm, x)
    x.add(skip)


@layer(stock, "Decoder", reviewed="618cb382")
def decoder(module: Any, x: Map) -> None:
    if module.in_shortcut:
        count = module.in_shortcut_repeats
        skip = Map(x.tensor().repeat_interleave(count, 1, output_size=x.shape[1] * count))
    through(module.conv_in, x)
    if module.in_shortcut:
        x.add(skip)
    through_each(x, *reversed(module.up_blocks))
    through_rms_norm(module.norm_out, x)
    through_each(x, module.conv_act, module.conv_out)


FAMILY = Family([decoder, resnet_block], blends(stock, "AutoencoderDC", 4))
