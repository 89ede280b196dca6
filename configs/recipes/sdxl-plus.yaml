# sdxl with our changes to the method. Its teacher is StyleID.
extends: [sdxl, plus]
triplets:
  sampling: {guidance_cutoff: 0.5, cache_interval: 2}
encode: {training_set: false}  # It trains on renderings alone.
