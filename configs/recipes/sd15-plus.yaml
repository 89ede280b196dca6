# sd15 with our changes to the method. Its teacher is StyleID.
extends: [sd15, plus]
triplets:
  sampling: {cache_interval: 3}
encode: {training_set: false}  # It trains on renderings alone.
