# Our changes to the paper's method, for a recipe to extend: `extends: [sd15, plus]`. docs/plus.md says
# what each is for. They have not been tried at full size.
styles:
  paintings: {renderer: teacher, renderings: 4, vary_references: 0.5}
extractor: {patch_statistics: 128}
adapter:
  network: {style_tokens: 16, content_blocks: [up]}
  consistency_weight: 1
  consistency_probability: 0.5
  rendering_share: 1
  teacher_share: 0.7
  crop_probability: 0.95
  controlnet: true
  noise_shift: 3
sampling: {start: adain, denoise: 1, denoise_follows_omega: true, match_palette: 0.5}
evaluate: {preset: null}
