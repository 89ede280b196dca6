# The paper's four terms on the stand-ins, short enough for an ablation without a GPU. Give it some
# hundreds of each: curate.source=PHOTOS pairs.source=PAINTINGS.
extends: stydiff-demo
pairs: {recolour: false, test_contents: 4, test_styles: 4}
stydiff: {texture: 0}
adapter: {steps: 300}
