"""A trainer that adds FAS and ES-AUC to a MONAI pipeline that was written without them."""

from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from typing import Any

from ignite.engine import Events
from ignite.metrics import MetricUsage
from monai.data import Dataset, SmartCacheDataset
from monai.engines import Evaluator, SupervisedTrainer, Workflow
from monai.handlers import ValidationHandler
from monai.utils import ensure_tuple
from torch import Tensor, nn
from torch.utils.data import Dataset as TorchDataset
from torch.utils.data import Subset

from fas_monai.fairness.datalist import add_groups
from fas_monai.fairness.handlers import ESAUC, FASHandler
from fas_monai.fairness.losses import FASLossWrapper
from fas_monai.fairness.losses.offsets import takes_logits

_GROUP, _INDEX = "fas_group", "fas_index"


def _data_list(dataset: Any) -> Sequence[Mapping[str, Any]]:
    if isinstance(dataset, Subset):
        items = _data_list(dataset.dataset)
        return [items[index] for index in dataset.indices]
    # SmartCacheDataset changes which item an index gives.
    in_order = isinstance(dataset, Dataset) and not isinstance(dataset, SmartCacheDataset)
    if not in_order or len(dataset) != len(dataset.data) or not all(isinstance(i, Mapping) for i in dataset.data):
        raise ValueError(
            f"FASTrainer needs a MONAI data set that gives the dicts of its data list in order, and got a "
            f"{type(dataset).__name__}. Use Dataset or CacheDataset, or add_groups and FASHandler."
        )
    return dataset.data


class _Grouped(TorchDataset):
    """Adds the group and the index after the transforms, so that a cache stays valid."""

    def __init__(self, dataset: Any, attribute: str) -> None:
        self.dataset, items = dataset, _data_list(dataset)
        grouped, self.names = add_groups(items, attribute, group_key=_GROUP, index_key=_INDEX)
        self.added = [
            {key: value for key, value in new.items() if key not in old or value is not old[key]}
            for old, new in zip(items, grouped, strict=True)
        ]

    def __len__(self) -> int:
        return len(self.added)

    def __getitem__(self, index: int) -> Any:
        item, added = self.dataset[index], self.added[index]

        def grouped(sample: Mapping[str, Any]) -> dict[str, Any]:
            # A key that the transforms dropped stays out, or the items of a batch would differ in their keys.
            return {
                **sample,
                **{key: value for key, value in added.items() if key in sample or key in (_GROUP, _INDEX)},
            }

        return list(map(grouped, item)) if isinstance(item, list) else grouped(item)


def _give_groups(engine: Workflow, attribute: str) -> _Grouped:
    loader: Any = copy(engine.data_loader)
    # Torch bars a new data set, as its sampler might not fit. This one has the same length and order.
    vars(loader)["dataset"] = _Grouped(loader.dataset, attribute)
    engine.data_loader = loader
    return loader.dataset


def _keep_sum(fas: FASLossWrapper, loss: nn.Module) -> None:
    """FAS gives a mean, and the bundle's learning rate was chosen for a sum."""
    values = [0]

    def count(module: nn.Module, inputs: Any, output: Tensor) -> None:
        # A loss of logits is called again with the offsets, and any other may be called on parts of the batch.
        values[0] = output.numel() + (0 if takes_logits(loss) else values[0])

    def scale(module: nn.Module, inputs: Any, mean: Tensor) -> Tensor:
        total, values[0] = mean * values[0], 0
        return total

    loss.register_forward_hook(count)
    fas.register_forward_hook(scale)


def _add_es_auc(evaluator: Evaluator, attribute: str) -> None:
    names = _give_groups(evaluator, attribute).names
    # The evaluator's own handlers log and save the metrics when its epoch ends, so this one must be ready by then.
    last_batch = Events.ITERATION_COMPLETED(every=evaluator.state.epoch_length)
    usage = MetricUsage(Events.EPOCH_STARTED, last_batch, Events.ITERATION_COMPLETED)  # type: ignore[arg-type]
    ESAUC(group_key=_GROUP, group_names=names, raw=True).attach(evaluator, "val_es_auc", usage)


class FASTrainer(SupervisedTrainer):
    """MONAI's ``SupervisedTrainer`` with its loss weighted by FAS, and with ``val_es_auc`` added to its validator.

    The loss may have any ``reduction``. The groups come from the data lists of the loaders. The key metric, and so the
    choice of epoch, stays as it is.

    Args:
        attribute: as in `add_groups`.
        fas_options: more arguments of `FASLossWrapper`, such as ``{"budget": 0}``.
        args: those of ``SupervisedTrainer``.
        kwargs: those of ``SupervisedTrainer``.
    """

    _validators: Sequence[Evaluator] = ()

    def __init__(self, *args: Any, attribute: str, fas_options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        if not attribute:
            raise ValueError("Name the key of the data list that holds the groups, as in --fas_attribute sex.")
        super().__init__(*args, **kwargs)
        dataset = _give_groups(self, attribute)
        if not dataset.names:
            raise ValueError(f"No item of the training data has a known {attribute!r}.")
        loss: Any = deepcopy(self.loss_function)  # A validation loss may share the original.
        reduction = getattr(loss, "reduction", None)
        if reduction is not None:
            loss.reduction = "none"
        self.loss_function = fas = FASLossWrapper(loss, len(dataset.names), len(dataset), **(fas_options or {}))
        if reduction == "sum":
            _keep_sum(fas, loss)
        if fas.mode == "released":
            self.optimizer.param_groups[0]["params"].append(fas.to(self.state.device).beta)
        FASHandler(fas, group_key=_GROUP, index_key=_INDEX, group_names=dataset.names).attach(self)
        for validator in dict.fromkeys(self._validators):
            _add_es_auc(validator, attribute)

    def _register_handlers(self, handlers: Sequence) -> None:
        super()._register_handlers(handlers)
        validating = [handler for handler in ensure_tuple(handlers) if isinstance(handler, ValidationHandler)]
        self._validators = [handler.validator for handler in validating if handler.validator is not None]
