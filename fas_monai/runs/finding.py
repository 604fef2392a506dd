"""`--finding`, which training and export share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict

from fas_monai.core.text import split_option


class Finding(BaseModel):
    """The disease that the positive label stands for."""

    model_config = ConfigDict(coerce_numbers_to_str=True, extra="forbid")
    name: str
    code: str | None = None
    scheme: str = "SCT"


def _finding(value: Any) -> Any:
    if value is None or isinstance(value, dict):
        return value
    return dict(zip(("name", "code", "scheme"), split_option(value), strict=False))


StatedFinding = Annotated[Finding | None, BeforeValidator(_finding)]
