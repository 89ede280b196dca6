# The paper's SDXL checkpoint: sd15's settings on the larger backbone.
extends: sd15
resolution: 1024
models:
  backbone: stabilityai/stable-diffusion-xl-base-1.0
  vae: madebyollin/sdxl-vae-fp16-fix  # SDXL's own overflows in fp16.
  canny: diffusers/controlnet-canny-sdxl-1.0
  tile: xinsir/controlnet-tile-sdxl-1.0
curate:
  min_side: 768
  shard_size: 500
presets:
  fast: {lora: latent-consistency/lcm-lora-sdxl}
trainer: {batch_size: 4}
