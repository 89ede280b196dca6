# The paper's method on the stand-in, for questions of quality without a GPU. Give it a thousand
# photos and paintings or so: curate.source=FOLDER.
extends: demo
resolution: 96
styles: mini
curate:
  held_out: 64
  picks: {photos: 240}
adapter:
  steps: 400
  rendering_share: 0
  noise_shift: 1
  checkpoint_every: 200
  validate_every: 200
sampling: {guidance: 1}  # More gives no more style on unseen paintings, and loses content.
evaluate: {contents: 6}
