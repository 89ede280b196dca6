# sd15 with our changes to the method. Its teacher is StyleID.
extends: [sd15, plus]
