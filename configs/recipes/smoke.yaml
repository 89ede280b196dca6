# Every stage on tiny random models, with no network. It tests the plumbing; the pictures are noise.
resolution: 32
models:
  backbone: standin:tiny-sd15/backbone
  canny: standin:tiny-sd15/controlnet
  tile: standin:tiny-sd15/controlnet
  clip: standin:tiny-clip
styles:
  warm: {filter: warm}
  violet: {imitate: violet}
  paint: {prompt: an oil painting, keywords: [oil painting]}
  anime: {prompt: an anime drawing, keywords: [anime]}  # No caption matches: the prompt alone.
curate:
  source: standin:tiny-photos
  held_out: 3
  min_side: 32
  shard_size: 8
  picks: {photos: 6, paintings: 2, zero_shot: false}  # A random CLIP would pass none.
loras: {rank: 2, steps: 2, batch_size: 2, examples: 3, min_examples: 2, min_clip_score: -1}
triplets:
  sampling: {steps: 2}
  shard_size: 8
  keep: {min_structure: -1, min_style: -10}
encode: {views: 2, zoom: 1.2}
adapter:
  network: {hidden_size: 16}
  steps: 12
  global_batch_size: 4
  warmup_steps: 4
  shuffle_window: 2
  checkpoint_every: 4
  log_every: 1
  validate_every: 6
  sample_images: 2
sampling: {steps: 2}
presets:
  tile: {steps: 2, control: tile}
evaluate: {contents: 2}
wandb: {mode: offline}
