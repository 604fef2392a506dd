"""`fas-monai export`: what an exported bundle holds."""

import json
import shutil
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fas_monai import __version__
from fas_monai.core.components import is_local_file, targets, without
from fas_monai.core.errors import InputError, require_extra
from fas_monai.core.files import json_text, new_folder, sha256
from fas_monai.core.shipped import shipped_bundle
from fas_monai.core.tensors import save_tensors
from fas_monai.images.transforms.dictionary import ANY_LENGTH
from fas_monai.runs import RunFolder, TrainedModel
from fas_monai.runs.finding import Finding
from fas_monai.runs.group_sources import in_deployment
from fas_monai.runs.outcome import Outcome, label_of
from fas_monai.runs.record import ExportRecord, RunRecord
from fas_monai.runs.trained import has_standard_preprocessing
from fas_monai.training.settings import TrainSettings
from fas_monai.workflows.export.app import write_app
from fas_monai.workflows.export.card import model_card
from fas_monai.workflows.export.configs import WITHOUT_GROUPS, exported_config, operator_config
from fas_monai.workflows.export.formats import write_onnx, write_torchscript
from fas_monai.workflows.export.options import ExportOptions
from fas_monai.workflows.export.reference import reference_of

_PRIVATE = [name for name, about in TrainSettings.about().items() if about.private]
_KEPT = (
    "finished",
    "synthetic",
    "versions",
    "calibration",
    "threshold",
    "best_epoch",
    "members",
    "val_auc",
    "statuses",
    "thresholds",
    "cut_points",
    "group_thresholds",
    "threshold_chosen_on",
    "preprocessing",
    "input_shape",
    "network",
    "wraps_network",
    "balances_classes",
    "adaptation",
)


def _record(trained: TrainedModel, finding: Finding | None) -> RunRecord:
    """The run's record, without all that could name a patient or a path of this machine."""
    settings: dict[str, Any] = trained.settings | dict.fromkeys(_PRIVATE)
    if Path(settings["backbone"]).is_absolute() or settings["backbone"].startswith((".", "~")):
        settings["backbone"] = f"local/{trained.design.config['model_type']}"  # type: ignore[index]
    if finding and not trained.record.synthetic:
        settings["finding"] = finding.model_dump()
    record = RunRecord(
        **trained.record.model_dump(include=set(_KEPT)),
        settings=settings,
        design=asdict(trained.design),
        appearance=trained.admission.appearance,
        orientation=trained.admission.as_stored,
        label=trained.record.label or label_of(trained.manifest()),
    )
    if settings["finding"] is None and not trained.outcome.several:
        raise InputError(
            f"Say what {Outcome.of(record).rule} means, as the model's DICOM reports will name it: pass "
            "--finding NAME or NAME,CODE with a SNOMED CT code, such as --finding 'diabetic retinopathy,4855003'."
        )
    record.reference = reference_of(trained)
    return record


def _metadata(template: Path, record: RunRecord) -> dict[str, Any]:
    metadata = json.loads((template / "configs" / "metadata.json").read_text(encoding="utf-8"))
    settings, model = record.settings, record.export
    assert model
    data = "SYNTHETIC phantoms" if record.synthetic else "the developers' own images"
    network = record.network_name + f" as an ensemble of {len(record.members)} members" * bool(record.members)
    image = metadata["network_data_format"]["inputs"]["image"]
    image["modality"] = ", ".join(record.appearance.get("modalities", ())) or image["modality"]
    image["num_channels"], *image["spatial_shape"] = ("*" if n == ANY_LENGTH else n for n in record.input_shape)
    if not has_standard_preprocessing(record):
        channels = {str(channel): "as the preprocessing gives it" for channel in range(image["num_channels"])}
        image |= {"format": "the preprocessing of run.json", "value_range": [], "channel_def": channels}
    elif record.design["preprocess"] == "colour":
        image |= {"format": "colour", "value_range": [0, 1]}
    elif record.design["volume"] == "slices":
        image |= {"format": "B-scans, each cropped and scaled on its own", "value_range": [-2, 2]}
    if (task := record.task).outputs > 1:
        kind = "logit for a softmax" if task.is_exclusive else "logit"
        channels = {str(output): f"calibrated {kind} of {name}" for output, name in enumerate(task.output_names)}
        metadata["network_data_format"]["outputs"]["pred"] |= {"num_channels": task.outputs, "channel_def": channels}
    packages = ["pytorch-ignite", "timm", *["transformers"] * bool(record.design["config"])]
    return metadata | {
        "name": model.name,
        "version": model.version,
        "changelog": {model.version: "Exported from a training run."},
        "monai_version": version("monai"),
        "pytorch_version": version("torch"),
        "numpy_version": version("numpy"),
        "required_packages_version": {"fas_monai": __version__} | {package: version(package) for package in packages},
        "task": f"Detection of {Outcome.of(record).title}",
        "description": f"{network}, trained on {data} with the method {settings['method']}."
        + f" {WITHOUT_GROUPS}" * bool(record.group_thresholds),
        "authors": "Not recorded",
        "copyright": "The weights belong to those who trained them. LICENSE covers the code and the configs.",
        "data_source": data,
    }


def _write_configs(template: Path, folder: Path, metadata: dict[str, Any], exported: TrainedModel) -> None:
    folder.mkdir()
    shutil.copy(template / "configs" / "logging.conf", folder)
    (folder / "metadata.json").write_text(json.dumps(metadata, indent=2) + "\n", encoding="utf-8")
    for name in ("inference", "evaluate"):
        (folder / f"{name}.json").write_text(json_text(exported_config(name, exported)), encoding="utf-8")


def export_run(run: Path, out: Path, options: ExportOptions) -> None:
    trained = TrainedModel(run)
    trained.require_finished()
    if trained.record.wraps_network:
        raise InputError(
            f"A {trained.settings['method']} model cannot be exported. Its method wraps the network, as one does that "
            "needs each patient's group, and a deployed model is one network that is given no demographics."
        )
    if without(trained.preprocessing, lambda _, value: is_local_file(value)) != trained.preprocessing:
        raise InputError("The run's 'preprocessing' reads a file of this machine, which an export could not hold.")
    if trained.record.export:
        raise InputError(f"{run} is an exported bundle already.")
    if options.onnx:
        require_extra("onnx", "--onnx", "onnx", "onnxscript", "onnxruntime")
    with new_folder(out) as folder:
        network, record, bundle = trained.predictor().network, _record(trained, options.finding), RunFolder(folder)
        settings, shape = record.settings, record.input_shape
        save_tensors({name: tensor.contiguous() for name, tensor in network.state_dict().items()}, bundle.model)
        name = options.name or settings["bundle"]
        seen, unknown = trained.seen_contents
        (seen := seen.salted()).write(bundle.seen)
        record.seen_salt = seen.salt
        record.export = ExportRecord(
            name=name, version=options.version, weights_sha256=sha256(bundle.model), history_unknown=bool(unknown)
        )
        record.write(bundle.record)
        template = shipped_bundle(trained.kind.template_bundle)
        metadata, exported = _metadata(template, record), TrainedModel(folder)
        _write_configs(template, folder / "configs", metadata, exported)
        shutil.copy(template / "LICENSE", folder)
        (folder / "docs").mkdir()
        (folder / "docs" / "README.md").write_text(model_card(trained, record, options.groups), encoding="utf-8")
        write_app(folder / "app", name, options.version, bool(trained.design.config))
        configs = {"metadata.json": metadata, "inference.json": operator_config(exported)}
        errors = {"TorchScript": write_torchscript(network, shape, configs, bundle.model.with_suffix(".ts"))}
        if options.onnx:
            errors["ONNX"] = write_onnx(network, shape, bundle.model.with_suffix(".onnx"))
    for kind, error in errors.items():
        print(f"The {kind} model is within {error:.1e} of the trained one.")
    modules = {name.partition(".")[0] for name in targets([record.network, record.preprocessing])}
    if user_modules := sorted(modules - {"fas_monai", "monai", "timm", "torch", "torchvision"}):
        print(f"Wherever the model is used, these modules of yours must be installed: {', '.join(user_modules)}.")
    if record.group_thresholds:
        print(WITHOUT_GROUPS, in_deployment(record.group_thresholds))
    print(f"The bundle is {out}. Complete its model card, docs/README.md, where it says 'not recorded'.")
