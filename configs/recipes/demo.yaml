# The whole pipeline on a small trained stand-in, on 2 cores within 10 minutes. It goes on from the
# adapter of `demo-long`, and teaches it one more look, by a LoRA. `adapter.init=null` starts from nothing.
extends: demo-long
styles:
  paintings: {renderings: 4}
  violet: {imitate: violet}
curate:
  picks: {photos: 48, paintings: 48}
adapter:
  init: standin:painter-adapter
  steps: 150
  learning_rate: 5.0e-4
  ema_decay: 0.98
  checkpoint_every: 50
  validate_every: 150
