"""open_clip, whose towers from timm are imported only when one is built.

timm imports wandb, and the two take a second. open_clip's own ViTs need neither.
"""

import sys

__all__ = ["open_clip"]
_NEED_TIMM = {f"open_clip.{name}_model" for name in ("timm", "naflex_genlip", "naflex_genlap")}

_mode, _filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
sys.set_lazy_imports_filter(lambda _importer, imported, _names: imported in _NEED_TIMM)
sys.set_lazy_imports("all")
try:
    import open_clip
finally:  # Both settings are the whole process's.
    sys.set_lazy_imports(_mode)
    sys.set_lazy_imports_filter(_filter)
