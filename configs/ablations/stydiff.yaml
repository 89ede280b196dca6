# Each variant is a change to the recipe, written as in a recipe's own file.
full: {}

# The paper's Table 3.
gram: {stydiff: {fusion: gram}}

# Table 4. Its first weighting is `full`.
more-content: {stydiff: {alpha: 1.5, beta: 0.7, gamma: 0.5, delta: 0.3}}
more-style: {stydiff: {alpha: 0.7, beta: 1.5, gamma: 0.5, delta: 0.3}}
more-element: {stydiff: {alpha: 0.7, beta: 0.7, gamma: 1.5, delta: 0.3}}
more-diffusion: {stydiff: {alpha: 0.7, beta: 0.7, gamma: 0.5, delta: 1.5}}

# Table 5. It names a ResNet-32, of which there is none for ImageNet.
resnet: {models: {encoder: timm/resnet34.a1_in1k}}
efficientnet: {models: {encoder: timm/efficientnet_b0.ra_in1k}}
vit: {models: {encoder: timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k}}
pvt: {models: {encoder: timm/pvt_v2_b1.in1k}}

# Table 6.
no-content: {stydiff: {alpha: 0}}
no-style: {stydiff: {beta: 0}}
no-element: {stydiff: {gamma: 0}}
no-diffusion: {stydiff: {delta: 0}}

# Ours: Eq. 7 as it is printed, and a fifth term.
aligned: {stydiff: {style_loss: aligned}}
texture: {stydiff: {texture: 30}}

# Baselines.
styleid: {evaluate: {baseline: styleid}}
adain: {evaluate: {baseline: adain}}
colour-transfer: {evaluate: {baseline: colour-transfer}}
copy: {evaluate: {baseline: copy}}
