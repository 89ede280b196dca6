# Shrinks a recipe to about one GPU-hour on SD1.5, with its real models and every stage. For a recipe
# of your own, write `extends: [mine.yaml, pilot]` and `scale_to: mine.yaml`.
curate:
  limit: 6000
  held_out: 12
  shard_size: 250
  picks: {photos: 60, paintings: 20}
loras: {steps: 500, min_examples: 8}
adapter:
  steps: 2000
  checkpoint_every: 250
  validate_every: 500
evaluate: {contents: 2}
# Every further process would spend minutes on loading and compiling.
trainer: {nodes: 1, devices: 1}
