# sdxl with our changes to the method. Its teacher is StyleID.
extends: [sdxl, plus]
