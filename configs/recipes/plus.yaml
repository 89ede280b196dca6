# Our changes to the paper's method, for a recipe to extend: `extends: [sd15, plus]`. docs/results.md has
# their figures on `mini`. They have not been tried at full size.
adapter:
  network: {style_tokens: 16}
  rendering_share: 0.5
  noise_shift: 6
sampling: {start: content, denoise: 0.85}
evaluate: {preset: null}
