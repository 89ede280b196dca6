# Adapt an export to styles of your own, on one GPU:
#
#   scadapter run finetune adapter.init=runs/sd15/export styles=my-styles/ curate.source=my-photos/
#
# my-styles/ holds a folder of example images for each style. The models, the resolution, the
# extractors and the sampling settings are the export's.
curate:
  held_out: 8
  limit: 20000
  picks: {photos: 200, paintings: 50}
loras: {steps: 500}
adapter:
  init: null
  steps: 2000
  global_batch_size: 8
  learning_rate: 3.0e-5
  warmup_steps: 50
  rendering_share: 0.5
  consistency_weight: 1
  consistency_probability: 0.5
  checkpoint_every: 250
  validate_every: 500
evaluate: {contents: 8}
