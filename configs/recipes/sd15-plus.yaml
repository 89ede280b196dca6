# sd15 with our changes to the method. Its stages up to `extractor` are those of sd15.
extends: [sd15, plus]
