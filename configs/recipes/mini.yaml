# The paper's method on a stand-in, with a real CLIP, for questions of quality without a GPU.
# Give it a thousand photos and paintings or so: curate.source=FOLDER.
resolution: 96
models:
  backbone: standin:painter/backbone
  grey: standin:painter/controlnet
  teacher: standin:painter/teacher.safetensors
  clip: timm/vit_base_patch32_clip_224.openai
styles: mini
curate:
  source: standin:demo/photos
  limit: 2000
  held_out: 64
  min_side: 96
  picks: {photos: 160, paintings: 80}
loras: {rank: 4, steps: 80, batch_size: 8, learning_rate: 4.0e-3, noise_shift: 4, examples: 32, min_examples: 2}
triplets:
  sampling: {steps: 4, guidance: 1, scheduler: ddim, control: grey, control_scale: 1}
  denoise: 1
  partial_share: 0.15
adapter:
  network: {hidden_size: 256}
  steps: 400
  global_batch_size: 16
  learning_rate: 2.0e-3
  warmup_steps: 20
  ema_decay: 0.98
  checkpoint_every: 200
  validate_every: 200
sampling: {steps: 6, guidance: 1, control: grey, control_scale: 1}
evaluate:
  contents: 6
  metrics: [gm_drop, resnet_gm, resnet_gm_drop, found, edges]
trainer: {batch_size: 16}
