"""What FAS did in a run, for its record and its report."""

from collections.abc import Mapping, Sequence
from typing import Any

from fas_monai.errors import listing


def weighting_of(last_epoch: Mapping[str, float], groups: Sequence[str]) -> dict[str, Any] | None:
    """From the last row of the history. None if FAS or the balance did not train that epoch."""
    if not any(f"fas_share_{name}" in last_epoch for name in groups):
        return None
    return {
        "weight_shares": {name: last_epoch[f"fas_share_{name}"] for name in groups},
        "given_up": [name for name in groups if last_epoch[f"fas_given_up_{name}"]],
    }


def describe_weighting(record: Mapping[str, Any]) -> dict[str, list[str]]:
    """The notes and the cautions for a run's report."""
    if not (weighting := record.get("weighting")):
        return {"notes": [], "cautions": []}
    images = record["train_images"]
    shares = [
        f"{name} {weighting['weight_shares'][name]:.1%} (with {count / images['all']:.1%} of the training images)"
        for name, count in zip(record["groups"], images["groups"], strict=True)
    ]
    method = "FAS" if record["settings"]["method"] == "fas" else "the balance"
    note = f"In the last epoch, {method} gave each group this share of the weight: {'; '.join(shares)}."
    caution = (
        f"FAS gave up on {listing(weighting['given_up'], most=len(shares))}: the model ranked those training images "
        "backwards, or no better than chance with all the weight that FAS could add. Check their labels."
    )
    return {"notes": [note], "cautions": [caution] * bool(weighting["given_up"])}
