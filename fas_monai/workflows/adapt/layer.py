"""The old network's last layer: reading its features and logits, and writing a fit back into it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from fas_monai.networks import Calibrated
from fas_monai.networks.ensemble import heads_of
from fas_monai.runs.predictor import Result, logits_of
from fas_monai.workflows.adapt.fitting import Fit, sources


@contextmanager
def without_calibration(network: Calibrated) -> Iterator[None]:
    """Calibrated grades are put in order, which loses logits that a new calibration may need."""
    stored = network.calibration.clone()
    network.calibration[0], network.calibration[1] = 1, 0
    try:
        yield
    finally:
        network.calibration.copy_(stored)


class Layer:
    """Its results were scored `without_calibration`.

    `logits` are linear in `features`, and NaN for an image without a result.

    `features` has no columns unless the network ends in one linear layer, which a user's network may not, and no
    image is a stack of B-scans.
    An ensemble's members' features stand side by side, so that the mean of their heads is one linear layer.

    `scaling` has the slope and intercept that give `logits` from the layer's raw output. Every grade takes those of
    `main_output`, so that one correction keeps the grades in order. `to_old` has the slope and intercept that turn
    `logits` back into the old calibrated logits.
    """

    def __init__(self, network: Calibrated, results: Sequence[Result], main_output: int) -> None:
        self.network, self.outputs = network.cpu().requires_grad_(False), network.design.outputs
        raw, self.features = logits_of(results, self.outputs), np.zeros((len(results), 0))
        # Another layer could make another B-scan a volume's highest, so volumes leave the layer as it is.
        has_volumes = any(result.stack for result in results)
        self.heads, self.scaling = [] if has_volumes else heads_of(network), self._calibration
        features = {row: result.features for row, result in enumerate(results) if result.features is not None}
        if self.heads and features:
            self.features = np.zeros((len(results), sum(head.in_features for head in self.heads)), np.float32)
            self.features[list(features)] = list(features.values())
            self.scaling = self.scaling[:, sources(main_output, network.grades, self.outputs)]
        self.logits = self.scaled(raw)
        slope = self._calibration[0] / self.scaling[0]
        self.to_old = np.array([slope, self._calibration[1] - slope * self.scaling[1]])

    def scaled(self, raw: np.ndarray) -> np.ndarray:
        return raw * self.scaling[0] + self.scaling[1]

    def as_before(self, raw: np.ndarray) -> np.ndarray:
        """The old model's calibrated logits."""
        return self.with_ordered_grades(self.scaled(raw) * self.to_old[0] + self.to_old[1])

    def _by_head(self, columns: np.ndarray) -> Iterator[tuple[torch.nn.Linear, torch.Tensor]]:
        return zip(self.heads, torch.from_numpy(columns).float().chunk(len(self.heads), dim=1), strict=True)

    @property
    def _calibration(self) -> np.ndarray:
        return self.network.calibration.view(2, -1).double().numpy()

    def with_ordered_grades(self, logits: np.ndarray) -> np.ndarray:
        """Make the logits of the grades non-increasing, as the network does."""
        grades, findings = np.hsplit(logits, [self.network.grades])
        return np.hstack([np.minimum.accumulate(grades, axis=1), findings])

    def apply(self, fit: Fit) -> None:
        """Change the network to give the fit's logits. The slope and the bias go into its calibration."""
        slope = np.array([correction.slope for correction in fit.corrections])
        bias = np.array([correction.bias for correction in fit.corrections])
        slope, bias = slope * self.scaling[0], slope * self.scaling[1] + bias
        if self.heads:
            change = np.array([correction.weight for correction in fit.corrections]) / slope[:, None]
            for head, part in self._by_head(change * len(self.heads)):
                head.weight[-self.outputs :] += part
        new = fit.calibration[0] * [slope, bias] + fit.calibration * [[0], [1]]
        self.network.calibration.copy_(torch.from_numpy(new).view_as(self.network.calibration))
