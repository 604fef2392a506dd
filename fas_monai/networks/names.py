"""What the name of a backbone stands for."""

from typing import Literal

from fas_monai.core.errors import InputError, nearest, require_extra

SHORT_NAMES = {
    "vgg": "vgg16",
    "swin_b": "swin_base_patch4_window7_224",
    "resnet": "resnet50",
    "convnext": "convnext_tiny",
    "densenet": "densenet121",
    "efficientnet": "efficientnet_b1",
    "vit_b": "vit_base_patch16_224",
}
VOLUME_NETWORKS = ("densenet121", "resnet18")


def resolve(
    name: str, spatial_dims: int, volume: str | None = None
) -> tuple[Literal["volume", "timm", "transformers"], str]:
    """The library that has this backbone, and its name there. `volume` is the flag of that name."""
    if spatial_dims == 3 and name in VOLUME_NETWORKS and volume in (None, "3d"):
        return "volume", name
    if "/" in name:
        require_extra("transformers", f"--backbone {name}", "transformers")
        return "transformers", name
    try:
        import timm
    except RuntimeError as error:
        raise InputError(
            f"timm cannot be imported ({error}). That happens when torch and torchvision are of different builds: "
            "install both from one source."
        ) from error

    short = name.casefold().replace("-", "_").replace("vgg_16", "vgg")
    full = SHORT_NAMES.get(short, name)
    if not timm.is_model(full.partition(".")[0]):
        raise InputError(
            f"--backbone is {name!r}: not a short name ({', '.join(SHORT_NAMES)}), a model of timm, or a model of "
            f"transformers as OWNER/NAME.{nearest(name, [*SHORT_NAMES, *timm.list_models()])}"
        )
    return "timm", full
