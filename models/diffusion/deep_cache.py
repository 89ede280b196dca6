"""Steps that reuse an earlier step's deep features, as in DeepCache (arXiv 2312.00858).

Only the UNet's blocks at full resolution run in every step. That changes the picture a little, so
only a preset's `cache_interval` turns it on.
"""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from scadapter.configs.sampling import SamplingConfig
from scadapter.models.diffusion.caching import Wrappers, unet_blocks
from scadapter.models.diffusion.wrapping import Call, batch_size, is_compiled


def deep_caches(pipe: Any, sampling: SamplingConfig) -> Wrappers:
    """The wrappers for one call of a diffusers pipeline."""
    if sampling.cache_interval == 1 or is_compiled(pipe.unet):
        return

    def reusing(call: Call) -> Call:
        step, kept = 0, None

        def reused(*arguments: Any, **options: Any) -> Any:
            nonlocal step, kept
            if sampling.is_whole(step, pipe.num_timesteps):
                # A copy, since a CUDA graph writes over its results.
                kept = tree_map_only(Tensor, Tensor.clone, call(*arguments, **options))
            step += 1
            size = batch_size(arguments, options)  # It halves if a callback ends the guidance.
            return tree_map_only(Tensor, lambda one: one[-size:], kept)

        return reused

    _, *deep, _ = unet_blocks(pipe.unet).values()
    for module in deep + ([pipe.controlnet] if sampling.control != "none" else []):
        yield module, reusing
