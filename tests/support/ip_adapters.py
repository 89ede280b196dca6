"""A random file in IP-Adapter's layout, and diffusers' own reading of it."""

import torch
from safetensors.torch import save_file


def write(path, unet, embedding):
    """Its layers are numbered 1, 3, 5, ... through the down, the up and then the mid blocks."""
    generator, width = torch.Generator().manual_seed(0), unet.config.cross_attention_dim
    shapes = {
        "image_proj.proj.weight": (4 * width, embedding),
        "image_proj.proj.bias": (4 * width,),
    }
    shapes |= {"image_proj.norm.weight": (width,), "image_proj.norm.bias": (width,)}
    blocks = (*unet.down_blocks, *unet.up_blocks, unet.mid_block)
    layers = [m for block in blocks for name, m in block.named_modules() if name.endswith("attn2")]
    for number, layer in enumerate(layers):
        for part in "kv":
            shapes[f"ip_adapter.{2 * number + 1}.to_{part}_ip.weight"] = layer.to_k.weight.shape
    save_file(
        {k: 0.3 * torch.randn(shape, generator=generator) for k, shape in shapes.items()}, path
    )
    return path


def load_into(pipe, path):
    pipe.load_ip_adapter(str(path.parent), "", path.name, image_encoder_folder=None)
    return pipe
