# sdxl with our changes to the method. Its stages up to `extractor` are those of sdxl.
extends: [sdxl, plus]
