"""An open training pipeline for SCAdapter and StyDiff, two methods of diffusion style transfer."""

# torch takes seconds to import, and the command line's help does not need it.
lazy from scadapter.api import Run, run
lazy from scadapter.configs.errors import UserError
lazy from scadapter.configs.extensions import Method, Metric, Renderer
lazy from scadapter.models.inference.pipeline import SCAdapterPipeline

__all__ = ["Method", "Metric", "Renderer", "Run", "SCAdapterPipeline", "UserError", "run"]
