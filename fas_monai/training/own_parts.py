"""Fits a config's own network, preprocessing and loss to a run, and refuses at its start what could not work."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.data import list_data_collate
from torch import Tensor, nn

from fas_monai.core.components import Description, build, is_local_file, without
from fas_monai.core.errors import InputError
from fas_monai.fairness.losses.offsets import takes_logits
from fas_monai.networks import Calibrated, Design, OwnClassifier


def _trying(what: str, step: Callable[[], Any]) -> Any:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return step()
    except InputError:
        raise
    except Exception as error:  # A user's code may raise anything.
        raise InputError(f"{what} ({type(error).__name__}: {' '.join(str(error).split())[:300]}).") from error


def own_network(network: Any, description: Any, design: Design, images: Tensor) -> tuple[OwnClassifier, Description]:
    """The network with a calibration, and the description from which it is built again without any download."""
    if design.frozen or design.hidden:
        raise InputError("--frozen and --hidden are for a --backbone, and not for a 'network_def' of your own.")
    if design.volume not in (None, "3d"):
        raise InputError(f"--volume {design.volume} is for a --backbone, and not for a 'network_def' of your own.")
    shape = tuple(images.shape)
    outputs: dict[str, Tensor] = {}
    with ExitStack() as hooks:
        for name, layer in network.named_modules() if isinstance(network, nn.Module) else ():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(
                    layer.register_forward_hook(lambda _, __, output, name=name: outputs.update({name: output}))
                )
        logits = _trying(f"'network_def' cannot take a batch of shape {shape}", lambda: network.eval()(images))
    wanted = [(len(images), width) for width in sorted({design.outputs, max(design.outputs, 2)})]
    if (found := tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__) not in wanted:
        raise InputError(
            f"'network_def' must give logits of shape {' or '.join(map(str, wanted))} for a batch of shape {shape}, "
            f"and gave {found}."
        )
    design = replace(
        design,
        head=next((name for name, out in outputs.items() if out.shape == logits.shape and out.equal(logits)), None),
    )
    # The stored weights take the place of those that the network started from.
    untrained = {"pretrained": False, "weights": None}
    description = without(description, lambda _, value: is_local_file(value))
    description |= {key: value for key, value in untrained.items() if key in description}

    def again() -> Tensor:
        copy = build(description).eval()
        copy.load_state_dict(network.state_dict())
        return copy(images)

    if not torch.allclose(
        _trying("'network_def' cannot be built again without its files and its first weights", again),
        logits,
        atol=1e-4,
        equal_nan=True,
    ):
        raise InputError("'network_def' gives other logits when it is built again from its arguments and its weights.")
    return OwnClassifier(network.train(), design), description


def rehearse(trainer: Any, validator: Any) -> None:
    """Pass a few images through the network as training and as scoring will, and change nothing."""
    network = trainer.network.eval()

    def logits(engine: Any, copies: int) -> Tensor:
        batch = list_data_collate([engine.data_loader.dataset[0] for _ in range(copies)])
        images, _, *more = engine.prepare_batch(batch, engine.state.device)
        return network(images.as_subclass(Tensor), *(more[0] if more else ()))

    _trying("The network cannot take what 'preprocessing' gives", lambda: logits(validator, 1))
    _trying("The network cannot take what 'augment' makes of an image: change that key", lambda: logits(trainer, 8))
    set_views(network, True)
    before = _trying("The network cannot take a rotated image: pass --views 1", lambda: logits(validator, 1))
    network.calibration[1] += 1
    shift = _trying("The network failed", lambda: logits(validator, 1)) - before
    network.calibration[1] -= 1
    set_views(network, False)
    if not torch.allclose(shift, torch.ones_like(shift), atol=1e-2):
        raise InputError("The method's network must end its forward pass with: return self.calibrated(logits)")


def set_views(network: nn.Module, trained: bool) -> None:
    """An epoch is validated on one view, since all of them would take as long as the epoch."""
    for module in network.modules():
        if isinstance(module, Calibrated):
            module.views = module.design.views if trained else 1


class _TwoClasses(nn.Module):
    """A cross-entropy of two logits, for the one logit that is their difference."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss, self.takes_logits = loss, takes_logits(loss)

    def forward(self, logit: Tensor, target: Tensor) -> Tensor:
        return self.loss(torch.cat([-logit, logit], dim=1) / 2, torch.cat([1 - target, target], dim=1))[:, None]


class _OfLabelled(nn.Module):
    """A target that is NaN has no loss."""

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.loss, self.takes_logits = loss, takes_logits(loss)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.loss(logits, targets.nan_to_num()) * ~targets.isnan()


def sample_loss(loss: Any, targets: np.ndarray) -> Any:
    """The loss with a value for each sample. `targets` are the training split's."""
    if hasattr(loss, "reduction"):
        loss.reduction = "none"
    if isinstance(loss, nn.CrossEntropyLoss) and targets.shape[1] == 1:
        loss = _TwoClasses(loss)
    y = torch.from_numpy(np.unique(np.nan_to_num(targets), axis=0))
    what = f"'loss' cannot take logits and float targets, both of shape {tuple(y.shape)}"
    right, wrong = _trying(what, lambda: [loss(side * (4 * y - 2), y) for side in (1, -1)])
    if right.shape[:1] != y.shape[:1]:
        raise InputError("'loss' must give a value for each sample, as a loss with reduction='none' does.")
    if not right.mean() < wrong.mean():
        raise InputError("'loss' must be lower for right logits than for wrong ones, as BCEWithLogitsLoss is.")
    if not np.isnan(targets).any():
        return loss
    if right.shape != y.shape:
        raise InputError("Some labels are missing, so 'loss' must give a value for each label of each sample.")
    return _OfLabelled(loss)


class _FunctionLoss(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.function(logits, targets)


def as_module(loss: Callable[..., Tensor]) -> nn.Module:
    return loss if isinstance(loss, nn.Module) else _FunctionLoss(loss)
