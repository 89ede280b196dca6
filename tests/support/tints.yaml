# A recipe on the stand-in `demo`, which knows tints and light, with the tiny CLIP.
resolution: 128
models:
  backbone: standin:demo/backbone
  tile: standin:demo/controlnet
  clip: standin:tiny-clip
styles:
  violet: {imitate: violet}
curate:
  source: standin:demo/photos
  limit: 2000
  held_out: 16
  min_side: 96
  picks: {photos: 120, paintings: 0, zero_shot: false}
loras: {rank: 4, steps: 80, batch_size: 8, learning_rate: 4.0e-3, noise_shift: 4, examples: 32, min_examples: 2}
triplets:
  sampling: {steps: 4, guidance: 1, scheduler: ddim, control: tile, control_scale: 1}
  denoise: 1
  partial_share: 0.15
sampling: {steps: 6, guidance: 1.5, control: tile, control_scale: 1}
trainer: {batch_size: 16}
