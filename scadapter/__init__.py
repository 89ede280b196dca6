"""An open training pipeline for SCAdapter and StyDiff, two methods of diffusion style transfer."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from scadapter.models.pipeline import SCAdapterPipeline

__all__ = ["SCAdapterPipeline"]


def __getattr__(name: str) -> Any:
    """torch takes seconds to import, and the command line's help does not need it."""
    if name == "SCAdapterPipeline":
        from scadapter.models.pipeline import SCAdapterPipeline

        return SCAdapterPipeline
    raise AttributeError(f"module 'scadapter' has no attribute {name!r}")
