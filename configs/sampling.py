"""The sections `sampling` and `presets`: how a picture is drawn."""

from typing import Literal

from scadapter.configs.fields import BaseConfig, Count, ModelLocation, NonNegative, Ratio, Share

Control = Literal["canny", "tile", "grey", "none"]


class SamplingConfig(BaseConfig):
    steps: Count = 50
    guidance: Ratio = 10.0
    scheduler: Literal["ddim", "dpm++", "lcm"] = "ddim"
    control: Control = "canny"
    control_scale: NonNegative = 0.6
    cache_interval: Count = 1  # The ControlNet and the UNet's deep blocks run once in so many.

    def is_whole(self, step: int, steps: int) -> bool:
        """Whether the step reuses nothing. The first and the last are always whole."""
        return step == 0 or (steps - 1 - step) % self.cache_interval == 0


class PresetConfig(SamplingConfig):
    """How a transfer is sampled."""

    # From pure noise, from the content, or from it with the references' latent statistics.
    start: Literal["noise", "content", "adain"] = "noise"
    denoise: Share = 0.8  # How far the last two are noised.
    denoise_follows_omega: bool = False  # Scale that by omega, so that at 0 the content stays.
    match_palette: Share = 0.0  # How far the result then moves to the references' palette.
    keep_detail: bool = False  # Apply the result's colour and light to the content's own pixels.
    lora: ModelLocation | None = None  # A few-step LoRA, for the `lcm` scheduler.
