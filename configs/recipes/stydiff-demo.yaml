# StyDiff on the small trained stand-ins, with the real VGG-16.
method: stydiff
resolution: 96
models:
  backbone: standin:demo/backbone
  encoder: timm/vgg16.tv_in1k
  vdvae: standin:stydiff/vdvae.safetensors
curate:
  source: standin:demo/photos
  limit: 2000
  held_out: 16
  min_side: 96
pairs:
  source: standin:stydiff/paintings
  limit: 2000
  held_out: 12
  recolour: true
  validation: 32
  test_contents: 8
  test_styles: 8
# `texture` is our fifth term. docs/results.md has the figures with and without it.
stydiff: {width: 96, layers: 8, min_noise: 0.5, texture: 30}
adapter:
  steps: 1400
  global_batch_size: 4
  learning_rate: 1.5e-3
  noise_shift: 3
  warmup_steps: 50
  ema_decay: 0.99
  checkpoint_every: 100
  validate_every: 350
sampling: {steps: 3, guidance: 1, control: none}
evaluate:
  metrics: [ssim, gm, gm_drop, pd, leak]
