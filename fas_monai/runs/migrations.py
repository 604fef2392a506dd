"""Brings the record that any release stored in run.json to today's form."""

from typing import Any

from fas_monai.runs.settings import TrainSettings

# What a run did before there was a setting for it, where that is not the setting's default.
_BEFORE_THE_SETTING = {"fas_beta_step": 0.02, "fas_beta_bound": 2.5, "fas_budget": 1.0, "fas_balance": False}
_ASSUMED_FINDING = {"name": "diabetic retinopathy", "code": "4855003", "scheme": "SCT"}


def migrate(record: dict[str, Any]) -> dict[str, Any]:
    """A copy whose settings say all that the run did. Its `format_version` stays that of its writer."""
    fields = TrainSettings.model_fields.items()
    defaults = {name: field.get_default(call_default_factory=True) for name, field in fields if not field.is_required()}
    # A run without the setting saw the local contrast. Today null stands for a choice by the backbone.
    settings = defaults | {"preprocess": "contrast"} | _BEFORE_THE_SETTING | record["settings"]
    # Bundles without --negative had a default finding, which says nothing of the label.
    config = record.get("config", {})
    if "negative" not in config and config.get("finding") == settings["finding"] == _ASSUMED_FINDING:
        settings["finding"] = None
    return record | {"settings": settings}
