# The paper's SD1.5 checkpoint. docs/method.md says which values are the paper's and which are ours.
resolution: 512
models:
  backbone: stable-diffusion-v1-5/stable-diffusion-v1-5
  clip: laion/CLIP-ViT-H-14-laion2B-s32B-b79K
  canny: lllyasviel/control_v11p_sd15_canny
  tile: lllyasviel/control_v11f1e_sd15_tile
styles: paper
curate:
  source: hf://datasets/Spawning/PD12M/metadata/*.parquet
  limit: 1000000
  min_side: 512
  exclude_words: [document, manuscript, handwritten, typewritten, herbarium, specimen, newspaper]
  picks: {photos: 5000, paintings: 5000}
triplets:
  sampling: {steps: 14}
adapter:
  steps: 100000
  global_batch_size: 64
  learning_rate: 1.0e-4
  consistency_weight: 0.1
  consistency_probability: 0.3
  drop_text: 0.05
  drop_content: 0.05
  drop_style: 0.05
sampling: {steps: 15, scheduler: dpm++, guidance: 10, control: canny, cache_interval: 3}
presets:
  paper: {steps: 50, guidance: 10, control: canny}
  tile: {steps: 50, guidance: 10, control: tile}
  fast: {steps: 4, scheduler: lcm, guidance: 1, lora: latent-consistency/lcm-lora-sdv1-5}
evaluate: {preset: paper}
