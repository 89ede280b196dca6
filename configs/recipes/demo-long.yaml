# `plus` on the painter, from scratch. Its export is `standin:painter-adapter`, where `demo` starts.
extends: [mini, plus]
resolution: 128
styles: paintings
curate:
  source: [standin:demo/photos, standin:painter/paintings, standin:painter/studies]
  held_out: 16
  shard_size: 20  # Picks take whole shards, and should come from every source.
  picks: {photos: 120, paintings: 400}
adapter:
  steps: 1200
  consistency_probability: 1
  consistency_weight: 2
  # That export was trained without these three parts of `plus`.
  network: {content_blocks: [down]}
  crop_probability: 0
  teacher_share: null
  ema_decay: 0.99
  validate_every: 600
sampling: {guidance: 2}
evaluate:
  contents: 4
  artistic: {content: standin:painter/held-out, style: standin:stydiff/paintings}
