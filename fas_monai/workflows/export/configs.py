"""An export's configs, which find the model beside them wherever the folder lies."""

from dataclasses import asdict
from typing import Any

from fas_monai.core.shipped import shipped_config
from fas_monai.runs import TrainedModel

WITHOUT_GROUPS = (
    "This model has a threshold for each group, under 'group_thresholds' in run.json. TorchScript, ONNX and MONAI "
    "Deploy's own operator know no group, and give no decision. The single 'threshold' of the weights and of run.json "
    "is the lowest, for a patient of unknown group, and refers more patients than the model's rule."
)


def operator_config(trained: TrainedModel) -> dict[str, Any]:
    """The keys that MONAI Deploy's own operator reads. It gives no `bundle_root`, so they refer to no file."""
    chain: Any = trained.preprocessing
    is_compose = isinstance(chain, dict) and chain["_target_"].rpartition(".")[2] == "Compose"
    steps = chain["transforms"] if is_compose and chain["_target_"].startswith("monai.") else chain
    probabilities = {
        "_target_": "fas_monai.deploy.stock.Probabilitiesd",
        "keys": "pred",
        "softmax": trained.task.is_exclusive,
    }
    if trained.record.group_thresholds:
        probabilities["caution"] = WITHOUT_GROUPS
    return {
        "preprocessing": {
            "_target_": "fas_monai.deploy.stock.ArrayPreprocessing",
            "transforms": steps if isinstance(steps, list) else [steps],
            "input_shape": trained.record.input_shape,
            "admission": asdict(trained.admission),
        },
        "postprocessing": {"_target_": "Compose", "transforms": [probabilities]},
    }


def exported_config(name: str, trained: TrainedModel) -> dict[str, Any]:
    """`evaluate` or `inference`, for this export."""
    assert trained.record.export
    config: dict[str, Any] = shipped_config(trained.kind.template_bundle, name) | {
        "name": trained.record.export.name,
        "image_kind": trained.kind.name,
        "spatial_dims": trained.spatial_dims,
        "backbone": trained.settings["backbone"],
        "bundle_root": "$fas_monai.training.bundle.bundle_root()",
        "output_dir": "@bundle_root",
    }
    if name == "inference":
        config |= operator_config(trained)
        config["evaluator"]["read"] = (
            "$@trained.reader(fas_monai.training.bundle.description('preprocessing#transforms'))"
        )
    return config
