"""An export's configs, which find the model beside them wherever the folder lies."""

from typing import Any

from fas_monai.shipped import shipped_config


def template_name(spatial_dims: int) -> str:
    return "fundus_resnet_fas" if spatial_dims == 2 else "oct_resnet_fas"


def exported_config(name: str, record: dict[str, Any]) -> dict[str, Any]:
    """`evaluate` or `inference`, for the export that has this record."""
    settings = record["settings"]
    return shipped_config(template_name(settings["spatial_dims"]), name) | {
        "name": record["export"]["name"],
        "backbone": settings["backbone"],
        "bundle_root": "$fas_monai.bundle.bundle_root()",
        "output_dir": "@bundle_root",
    }
