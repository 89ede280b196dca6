# The whole pipeline on a small trained stand-in, on 2 cores within 10 minutes. It goes on from the
# adapter of `demo-long`, gently, and adds five plain looks. docs/plus.md shows how to start from nothing.
extends: demo-long
styles: demo
curate:
  limit: 120
  held_out: 6
  # Few paintings: as references in a plain look, they teach that a painting asks for no strokes.
  picks: {photos: 36, paintings: 8}
adapter:
  init: standin:painter-adapter
  steps: 50
  warmup_steps: 10
  learning_rate: 2.0e-5
  ema_decay: 0.95
  checkpoint_every: 25
  validate_every: 50
