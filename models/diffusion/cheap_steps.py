"""Steps that do less: without guidance, or on an earlier step's deep features.

Both change the picture a little, so only a preset turns them on.
"""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from scadapter.configs.sampling import SamplingConfig
from scadapter.models.diffusion.caching import Wrappers, unet_blocks
from scadapter.models.diffusion.wrapping import Call, batch_size, is_compiled, on_conditional_half


class CheapSteps:
    """Follows one call of a diffusers pipeline, in which each step ends with the UNet."""

    def __init__(self, pipe: Any, sampling: SamplingConfig, pictures: int) -> None:
        self.pipe, self.sampling, self.pictures, self.step = pipe, sampling, pictures, 0

    def wrappers(self) -> Wrappers:
        """The innermost comes first."""
        unet = self.pipe.unet
        controlnets = [self.pipe.controlnet] if self.sampling.control != "none" else []
        if self.sampling.cache_interval > 1 and not is_compiled(unet):
            # As in DeepCache (arXiv 2312.00858), only the blocks at full resolution run each time.
            _, *deep, _ = unet_blocks(unet).values()
            yield from ((module, self._reusing) for module in (*deep, *controlnets))
        yield from ((network, self._guiding) for network in (unet, *controlnets))
        yield unet, self._counting

    def _reusing(self, call: Call) -> Call:
        kept: Any = None

        def reused(*arguments: Any, **options: Any) -> Any:
            nonlocal kept
            if self.sampling.is_whole(self.step, self.pipe.num_timesteps):
                # A copy, since a CUDA graph writes over its results.
                kept = tree_map_only(Tensor, Tensor.clone, call(*arguments, **options))
            size = batch_size(arguments, options)
            return tree_map_only(Tensor, lambda one: one[-size:], kept)

        return reused

    def _guiding(self, call: Call) -> Call:
        """With one prediction for both halves, the pipeline's guidance changes nothing."""
        unguided = on_conditional_half(call, self.pictures)

        def chosen(*arguments: Any, **options: Any) -> Any:
            is_guided = self.sampling.is_guided(self.step, self.pipe.num_timesteps)
            return (call if is_guided else unguided)(*arguments, **options)

        return chosen

    def _counting(self, call: Call) -> Call:
        def counted(*arguments: Any, **options: Any) -> Any:
            result = call(*arguments, **options)
            self.step += 1
            return result

        return counted
