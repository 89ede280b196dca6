# sdxl in one GPU-hour, with a verdict on whether the whole will work.
extends: [sdxl, pilot]
scale_to: sdxl
# An image costs eight times what it does on SD1.5, so it tries four of the styles.
styles:
  {abstract: null, anime: null, cubism: null, modern-art: null, realism: null, romanticism: null,
   colored-sketch: null, sunshine: null, autumn: null, impressionism: null}
curate:
  limit: 3000
  picks: {photos: 32, paintings: 8}
loras: {steps: 250}
adapter:
  steps: 800
  global_batch_size: 16
  checkpoint_every: 200
  validate_every: 400
