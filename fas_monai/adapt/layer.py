"""The old network's last layer: its input and logits, and putting a fit into it."""

from collections.abc import Sequence

import numpy as np
import torch

from fas_monai.adapt.fitting import Fit
from fas_monai.networks import Calibrated
from fas_monai.runs.predictor import Result, logits_of


class Layer:
    """`logits` are linear in `features`, and NaN for an image without a result.

    `features` has no columns unless the network ends in one linear layer, which a user's own may not.
    """

    def __init__(self, network: Calibrated, results: Sequence[Result]) -> None:
        self.network, self.outputs = network.cpu().requires_grad_(False), network.design.outputs
        self.logits, self.features = logits_of(results, self.outputs), np.zeros((len(results), 0))
        self.head = head = getattr(network, "head", None)
        scored = [place for place, result in enumerate(results) if result.features is not None]
        if head is None or not scored or results[scored[0]].features.shape != (head.in_features,):  # type: ignore[union-attr]
            return
        features = np.stack([results[place].features for place in scored])  # type: ignore[misc]
        raw = head(torch.from_numpy(features))
        raw = raw if raw.shape[1] == self.outputs else raw[:, 1:] - raw[:, :1]
        if raw.shape[1] == self.outputs and np.allclose(network.calibrated(raw), self.logits[scored], 1e-3, 1e-3):
            self.features = np.zeros((len(results), features.shape[1]), np.float32)
            self.features[scored] = features
            self.logits[scored] = raw.numpy() * self._calibration[0] + self._calibration[1]

    @property
    def _calibration(self) -> np.ndarray:
        return self.network.calibration.view(2, -1).double().numpy()

    def as_given(self, logits: np.ndarray) -> np.ndarray:
        """These calibrated logits as the network would give them, which keeps grades in order."""
        slope, intercept = self._calibration
        return self.network.calibrated(torch.from_numpy((logits - intercept) / slope)).double().numpy()

    def take(self, fit: Fit) -> None:
        """Change the network to give the fit's logits. The slope and the bias go into its calibration."""
        old = self._calibration
        slope, bias = (np.array([getattr(own, name) for own in fit.corrections]) for name in ("slope", "bias"))
        if self.head is not None and self.features.shape[1]:
            change = np.array([own.weight for own in fit.corrections]) / (slope * old[0])[:, None]
            self.head.weight[-self.outputs :] += torch.from_numpy(change).float()
        new = fit.calibration[0] * [slope * old[0], slope * old[1] + bias] + [0 * bias, fit.calibration[1]]
        self.network.calibration.copy_(torch.from_numpy(new).view_as(self.network.calibration))
