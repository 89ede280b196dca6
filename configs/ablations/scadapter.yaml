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

# Those of `plus` judge the adapter, so no picture is moved to its reference's palette afterwards.
plus: &plus {extends: plus, sampling: {match_palette: 0}}
plus-no-statistics: {<<: *plus, extractor: {patch_statistics: 0}}
plus-no-teacher: {<<: *plus, styles: {paintings: null}}
plus-no-controlnet: {<<: *plus, adapter: {controlnet: false}}
plus-no-teacher-share: {<<: *plus, adapter: {teacher_share: null}}
plus-no-crops: {<<: *plus, adapter: {crop_probability: 0}}
plus-content-down: {<<: *plus, adapter: {network: {content_blocks: [down]}}}
plus-palette: {extends: plus}

# Baselines.
ip-adapter: {method: ip-adapter, adapter: {init: null}}
ip-adapter-plus: {<<: *plus, method: ip-adapter, adapter: {init: null}}
instantstyle: {method: ip-adapter, adapter: {init: null}, evaluate: {baseline: instantstyle}}
styleid: {evaluate: {baseline: styleid}}
adain: {evaluate: {baseline: adain}}
colour-transfer: {evaluate: {baseline: colour-transfer}}
copy: {evaluate: {baseline: copy}}
