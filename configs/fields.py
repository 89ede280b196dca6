"""The value types that recipes and cluster files share."""

import contextlib
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from scadapter.configs.locations import anchor_model, anchor_path


class BaseConfig(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_default=True,
    )


def _number(value: Any) -> Any:
    """pydantic reads `1e5` as a float, but not as a whole number."""
    if isinstance(value, str) and "e" in value.lower():
        with contextlib.suppress(ValueError):
            return float(value)
    return value


Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Several = Annotated[int, Field(ge=2), BeforeValidator(_number)]
Real = Annotated[float, BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Ratio = Annotated[float, Field(ge=1), BeforeValidator(_number)]
Share = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,47}$")]
Location = Annotated[str, AfterValidator(anchor_path)]
ModelLocation = Annotated[str, AfterValidator(anchor_model)]
RecipeName = Annotated[str, AfterValidator(lambda name: anchor_path(name) if "." in name else name)]
