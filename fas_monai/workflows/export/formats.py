"""A network as TorchScript and as ONNX, each checked against it and cleared of this machine's paths."""

import io
import json
import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fas_monai.core.errors import InputError
from fas_monai.images.transforms.dictionary import ANY_LENGTH
from fas_monai.images.transforms.preparation import example_shape
from fas_monai.networks import Calibrated
from fas_monai.networks.outliers import OutlierDetector, early_features
from fas_monai.runs.predictor import unwrapped

TOLERANCE = 1e-4


class _Refusing(torch.nn.Module):
    """Gives NaN for an outlier. MONAI Deploy's own operator and ONNX Runtime run a file, and no `Predictor`."""

    def __init__(self, network: Calibrated, outliers: OutlierDetector) -> None:
        super().__init__()
        self.network, self.outliers, self.layer = network, deepcopy(outliers), outliers.layer

    def forward(self, image: Tensor) -> Tensor:
        with early_features(unwrapped(self.network), self.layer) as taken:
            logits = self.network(image)
        return logits.masked_fill((self.outliers(taken[0]) > self.outliers.limit)[:, None], torch.nan)


def _whole(network: Calibrated) -> torch.nn.Module:
    return _Refusing(network, network.outliers).eval() if network.outliers else network


def _images(count: int, shape: Sequence[int]) -> Tensor:
    generator, shape = torch.Generator().manual_seed(count), example_shape(shape, b_scans=count + 3)
    coarse = torch.rand(count, shape[0], *[8] * (len(shape) - 1), generator=generator)
    return F.interpolate(coarse, size=tuple(shape[1:])) * torch.rand(count, *shape, generator=generator)


def _check(kind: str, exported: Callable[[Tensor], Tensor], network: torch.nn.Module, shape: Sequence[int]) -> float:
    """The largest difference in probability, at other sizes of batch and volume than were traced."""
    with torch.no_grad():
        batches = [_images(count, shape) for count in (1, 3)]
        error = float(torch.cat([exported(x).sigmoid() - network(x).sigmoid() for x in batches]).abs().max())
    if not error <= TOLERANCE:
        raise InputError(f"The {kind} model differs from the trained one by {error:.2g}, so nothing was exported.")
    return error


@contextmanager
def _converting(kind: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # A user's network may hold an operation that the format lacks.
        reason = " ".join(str(error.__cause__ or error).split())[:200]
        raise InputError(f"The network cannot be written as {kind} ({reason}).{advice}") from error


def write_torchscript(network: Calibrated, shape: Sequence[int], configs: dict[str, Any], path: Path) -> float:
    """`configs` go into the file, by their names."""
    traced = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # Of sizes that become constants, and of TorchScript's retirement.
        with _converting("TorchScript"):
            module = torch.jit.trace(_whole(network), _images(2, shape), check_trace=False)
        torch.jit.save(module, traced, _extra_files={name: json.dumps(config) for name, config in configs.items()})
        with zipfile.ZipFile(traced) as source, zipfile.ZipFile(path, "w") as target:
            for member in source.infolist():
                if not member.filename.endswith(".debug_pkl"):  # These name the source files.
                    # MONAI Deploy finds the configs only in a folder that is named as the file is.
                    target.writestr(f"{path.stem}/{member.filename.partition('/')[2]}", source.read(member))
        with path.open("rb") as file, torch.jit.optimized_execution(False):
            loaded = torch.jit.load(file)
            if network.outliers:
                loaded.outliers.limit.fill_(torch.inf)  # The check's random images are outliers.
            return _check("TorchScript", loaded, network, shape)


def write_onnx(network: Calibrated, shape: Sequence[int], path: Path) -> float:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), _converting("ONNX", " Leave out --onnx."):
        warnings.simplefilter("ignore")
        names: dict[str, Any] = {"input_names": ["image"], "output_names": ["pred"]}
        axes = {0: "batch"} | ({2: "b_scans"} if ANY_LENGTH in shape else {})
        program = torch.onnx.export(
            _whole(network), (_images(2, shape),), dynamo=True, dynamic_shapes=(axes,), verbose=False, **names
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces.
    program.save(path, external_data=False)
    onnxruntime.disable_telemetry_events()
    options, no_limit = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(np.array(np.inf, "f"))
    if network.outliers:
        options.add_initializer("outliers.limit", no_limit)  # The check's random images are outliers.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return _check("ONNX", lambda x: torch.from_numpy(session.run(None, {"image": x.numpy()})[0]), network, shape)
