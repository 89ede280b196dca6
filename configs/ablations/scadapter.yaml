# Each variant is a change to the recipe, written as in a recipe's own file.
full: {}

# The paper's ablations.
no-kvs: {adapter: {network: {style_attention: separate}}}
no-consistency: {adapter: {consistency_weight: 0}}
ten-styles: {extractor: {looks: 10}}

# Ours.
no-disentanglement: {extractor: {content: none}}
colour: {extractor: {content: colour}}
renderings: {adapter: {rendering_share: 0.5}}
plus: {extends: plus}
plus-no-statistics: {extends: plus, extractor: {patch_statistics: 0}}
plus-no-teacher: {extends: plus, styles: {paintings: null}}
plus-no-controlnet: {extends: plus, adapter: {controlnet: false}}
plus-no-teacher-share: {extends: plus, adapter: {teacher_share: null}}
plus-no-crops: {extends: plus, adapter: {crop_probability: 0}}
plus-content-down: {extends: plus, adapter: {network: {content_blocks: [down]}}}

# Baselines.
ip-adapter: {method: ip-adapter, adapter: {init: null}}
ip-adapter-plus: {extends: plus, method: ip-adapter, adapter: {init: null}}
instantstyle: {method: ip-adapter, adapter: {init: null}, evaluate: {baseline: instantstyle}}
styleid: {evaluate: {baseline: styleid}}
adain: {evaluate: {baseline: adain}}
colour-transfer: {evaluate: {baseline: colour-transfer}}
copy: {evaluate: {baseline: copy}}
