"""`fas-monai export`: what an exported bundle holds."""

import json
import shutil
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from fas_monai.errors import InputError, require_extra
from fas_monai.export.app import write_app
from fas_monai.export.card import model_card
from fas_monai.export.formats import write_onnx, write_torchscript
from fas_monai.files import new_folder, sha256
from fas_monai.flags import Flags, Place, Values
from fas_monai.runs import RunFolder, TrainedModel
from fas_monai.runs.folder import save_tensors
from fas_monai.runs.outcome import Outcome, label_of
from fas_monai.runs.settings import Finding, StatedFinding
from fas_monai.shipped import shipped_bundle

_PRIVATE = ("output_dir", "manifest", "dataset_dir", "weights", "cache_dir")
_KEPT = ("finished", "synthetic", "versions", "calibration", "threshold", "best_epoch", "val_auc", "statuses")


class Options(Flags):
    run: Place
    out: Place
    onnx: bool
    groups: Values
    finding: StatedFinding = None
    name: Annotated[str, Field(pattern=r"^[\w .+-]{1,64}$")] | None
    version: Annotated[str, Field(pattern=r"^\d{1,6}\.\d{1,6}\.\d{1,6}$")]


def _record(trained: TrainedModel, finding: Finding | None) -> dict[str, Any]:
    """The run's record, less all that could name a patient or a place on this machine."""
    settings: dict[str, Any] = trained.settings | dict.fromkeys(_PRIVATE)
    if Path(settings["backbone"]).is_absolute() or settings["backbone"].startswith((".", "~")):
        settings["backbone"] = f"local/{trained.design.config['model_type']}"  # type: ignore[index]
    if finding and not trained.record["synthetic"]:
        settings["finding"] = finding.model_dump()
    record = {key: trained.record.get(key) for key in _KEPT} | {"settings": settings, "design": asdict(trained.design)}
    record |= {"appearance": trained.admission.appearance, "orientation": trained.admission.as_stored}
    record["label"] = trained.record.get("label") or label_of(trained.manifest())
    if settings["finding"] is None:
        raise InputError(
            f"Say what {Outcome.of(record).rule} means, as the model's DICOM reports will name it: pass "
            "--finding NAME or NAME,CODE with a SNOMED CT code, such as --finding 'diabetic retinopathy,4855003'."
        )
    return record


def _metadata(template: Path, record: dict[str, Any]) -> dict[str, Any]:
    metadata = json.loads((template / "configs" / "metadata.json").read_text(encoding="utf-8"))
    settings, model = record["settings"], record["export"]
    data = "SYNTHETIC phantoms" if record["synthetic"] else "the developers' own images"
    image = metadata["network_data_format"]["inputs"]["image"]
    image["spatial_shape"] = settings["image_size"]
    if record["design"]["preprocess"] == "colour":
        image |= {"format": "colour", "value_range": [0, 1]}
    packages = ["fas_monai", "pytorch-ignite", "timm", *["transformers"] * bool(record["design"]["config"])]
    return metadata | {
        "name": model["name"],
        "version": model["version"],
        "changelog": {model["version"]: "Exported from a training run."},
        "monai_version": version("monai"),
        "pytorch_version": version("torch"),
        "numpy_version": version("numpy"),
        "required_packages_version": {package: version(package) for package in packages},
        "task": f"Detection of {Outcome.of(record).title}",
        "description": f"{settings['backbone']}, trained on {data} with the method {settings['method']}.",
        "authors": "Not recorded",
        "copyright": "The weights belong to those who trained them. LICENSE covers the code and the configs.",
        "data_source": data,
    }


def _write_configs(template: Path, folder: Path, metadata: dict[str, Any], settings: dict[str, Any]) -> None:
    folder.mkdir()
    shutil.copy(template / "configs" / "logging.conf", folder)
    (folder / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n", encoding="utf-8")
    for name in ("inference.json", "evaluate.json"):
        config = json.loads((template / "configs" / name).read_text(encoding="utf-8"))
        config |= {key: settings[key] for key in ("backbone", "image_size")}
        config |= {"name": metadata["name"], "bundle_root": "$fas_monai.runs.bundle_root()"}
        config["output_dir"] = "@bundle_root"
        (folder / name).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def export_run(options: Options) -> None:
    trained = TrainedModel(options.run)
    if trained.needs_group:
        raise InputError(
            "A transfer model cannot be exported: it needs each patient's group to choose a network, "
            "and a deployed model is given no demographics. Train with another --method."
        )
    if "export" in trained.record:
        raise InputError(f"{options.run} is an exported bundle already.")
    if options.onnx:
        require_extra("onnx", "--onnx", "onnx", "onnxscript", "onnxruntime")
    with new_folder(options.out) as folder:
        network, record, bundle = trained.network(), _record(trained, options.finding), RunFolder(folder)
        settings, shape = record["settings"], trained.preparation().shape
        save_tensors({name: tensor.contiguous() for name, tensor in network.state_dict().items()}, bundle.model)
        name = options.name or settings["bundle"]
        record["export"] = {"name": name, "version": options.version, "weights_sha256": sha256(bundle.model)}
        bundle.write_record(record)
        template = shipped_bundle("fundus_resnet_fas" if settings["spatial_dims"] == 2 else "oct_resnet_fas")
        metadata = _metadata(template, record)
        _write_configs(template, folder / "configs", metadata, settings)
        shutil.copy(template / "LICENSE", folder)
        (folder / "docs").mkdir()
        (folder / "docs" / "README.md").write_text(model_card(trained, record, options.groups), encoding="utf-8")
        write_app(folder / "app", name, options.version, bool(trained.design.config))
        errors = {"TorchScript": write_torchscript(network, shape, metadata, bundle.model.with_suffix(".ts"))}
        if options.onnx:
            errors["ONNX"] = write_onnx(network, shape, bundle.model.with_suffix(".onnx"))
    for kind, error in errors.items():
        print(f"The {kind} model is within {error:.1e} of the trained one.")
    print(f"The bundle is {options.out}. Complete its model card, docs/README.md, where it says 'not recorded'.")
