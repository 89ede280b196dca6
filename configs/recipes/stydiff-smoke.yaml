# StyDiff's stages on tiny random models, with no network. Both sources are the same folder.
method: stydiff
resolution: 32
models:
  backbone: standin:tiny-sd15/backbone
  encoder: standin:tiny-encoder
  vdvae: standin:tiny-vdvae/vdvae.safetensors
curate: {source: standin:tiny-photos, held_out: 4, min_side: 32, shard_size: 8}
pairs:
  source: standin:tiny-photos
  held_out: 6
  train: 30
  validation: 5
  test_contents: 2
  test_styles: 2
stydiff: {width: 8, layers: 4}
adapter:
  steps: 12
  global_batch_size: 4
  warmup_steps: 4
  shuffle_window: 2
  checkpoint_every: 4
  log_every: 1
  validate_every: 6
  sample_images: 2
sampling: {steps: 2, guidance: 1, control: none}
evaluate: {metrics: [ssim]}
wandb: {mode: offline}
