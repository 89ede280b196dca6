# sd15 in one GPU-hour, with a verdict on whether the whole will work.
extends: [sd15, pilot]
scale_to: sd15
