# smoke, on a tiny random model with SDXL's structure, and with aspect-ratio buckets.
extends: smoke
max_aspect: 2
models:
  backbone: standin:tiny-sdxl/backbone
  canny: standin:tiny-sdxl/controlnet
  tile: standin:tiny-sdxl/controlnet
trainer: {gradient_checkpointing: true}
