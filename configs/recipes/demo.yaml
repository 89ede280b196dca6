# The whole pipeline on a small trained stand-in: visible transfer on 2 cores within 10 minutes.
resolution: 128
models:
  backbone: standin:demo/backbone
  tile: standin:demo/controlnet
  clip: standin:resnet18
styles: demo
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
encode: {views: 2, zoom: 1.25}
adapter:
  network: {hidden_size: 256}
  steps: 600
  global_batch_size: 16
  learning_rate: 2.0e-3
  warmup_steps: 20
  ema_decay: 0.98
  rendering_share: 0.9
  noise_shift: 6
  checkpoint_every: 100
  validate_every: 200
sampling: {steps: 6, guidance: 1.5, control: tile, control_scale: 1}
evaluate: {contents: 16}
trainer: {batch_size: 16}
