"""The flags of the bundles of release 0.1.0, as their configs spelt them. The names of its runs depend on these."""

from typing import Any

_THAWED = "str(@frozen).lower() in ('false', '0')"
_RESNET18 = f"@manifest and @backbone == 'resnet18' and {_THAWED}"
_ALL: dict[str, Any] = {
    "output_dir": "$str(@bundle_root) + '/runs/' + @name",
    "finding": {"name": "diabetic retinopathy", "code": "4855003", "scheme": "SCT"},
    "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
    "num_workers": "$4 if str(@device).startswith('cuda') else 0",
    "fas_beta_bound": 3.0,
    "freeze_early": True,
    "views": 1,
}
_FUNDUS = _ALL | {"image_size": "$[320, 320] if @manifest else [64, 64]"}
_OCT = _ALL | {"image_size": "$[32, 64, 64] if @manifest else [32, 32, 32]", "epochs": "$12 if @manifest else 4"}

# A flag that is not here has the same default today. One whose default changes must be added.
FLAGS = {
    "fundus_densenet_fas": _FUNDUS | {"epochs": "$6 if @manifest else 4"},
    "fundus_resnet_fas": _FUNDUS
    | {
        "epochs": f"$7 if {_RESNET18} and @transfer_epochs != 7 else 8",
        "views": f"$4 if @manifest and {_THAWED} else 1",
        "freeze_early": f"$not ({_RESNET18})",
    },
    "oct_densenet_fas": _OCT,
    "oct_resnet_fas": _OCT,
}
