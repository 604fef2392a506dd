"""Brings the stored `state_dict` of a network to today's form."""

from torch import Tensor

# The last layer of each backbone of format 1, which kept it there.
_HEADS = ("backbone.fc.", "backbone.classifier.", "backbone.head.fc.", "backbone.class_layers.out.")


def migrate_network(stored: dict[str, Tensor]) -> None:
    if "head.weight" not in stored:
        for old in (old for old in _HEADS if f"{old}weight" in stored):
            stored["head.weight"] = stored.pop(f"{old}weight").reshape(1, -1)
            stored["head.bias"] = stored.pop(f"{old}bias")
