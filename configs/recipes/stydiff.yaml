# StyDiff on SD1.5, with its paper's data sizes. docs/stydiff.md says how to get the two folders, and
# which values are the paper's and which are ours.
method: stydiff
resolution: 512
models:
  backbone: stable-diffusion-v1-5/stable-diffusion-v1-5
  encoder: timm/vgg16.tv_in1k
  vdvae: https://openaipublic.blob.core.windows.net/very-deep-vaes-assets/vdvae-assets-2/imagenet64-iter-1600000-model-ema.th
curate:
  source: coco/train2017
  limit: 100000
  held_out: 500
pairs:
  source: wikiart
  limit: 68669
  held_out: 400
  train: 100000
  validation: 20000
  test_contents: 400
  test_styles: 200
adapter:
  steps: 20000
  global_batch_size: 32
  learning_rate: 1.0e-4
  warmup_steps: 200
  ema_decay: 0.999
  validate_every: 5000
sampling:
  {steps: 20, scheduler: dpm++, guidance: 1, control: none, start: content, denoise: 0.9, cache_interval: 3}
evaluate:
  metrics: [ssim, gm, gm_drop, lpips, pd, leak]
trainer: {batch_size: 4}
