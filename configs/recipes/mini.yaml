# The paper's method on the stand-in, with a real CLIP, for questions of quality without a GPU.
# Give it a thousand photos and paintings or so: curate.source=FOLDER.
extends: demo
resolution: 96
models: {clip: timm/vit_base_patch32_clip_224.openai}
styles: mini
curate:
  held_out: 64
  picks: {photos: 160, paintings: 80, zero_shot: true}
encode: {views: 1}
adapter:
  steps: 400
  rendering_share: 0
  noise_shift: 1
  checkpoint_every: 200
  validate_every: 200
sampling: {guidance: 1}  # More gives no more style on unseen paintings, and loses content.
evaluate: {contents: 6}
