"""A stand-in for a GPU. Its tensors live on the host, and it objects where CUDA would fail or wait."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from ignite.engine import Events
from monai.engines import SupervisedTrainer
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)
_WAITS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__contains__", "__repr__", "__format__"}
_WAITS |= {"nonzero", "argwhere", "unique", "masked_select", "bincount", "equal", "allclose", "is_nonzero"}
_ACROSS_DEVICES = {"_has_compatible_shallow_copy_type", "__set__", "_parse_to", "view_as", "expand_as", "reshape_as"}


class DeviceFault(AssertionError):
    pass


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return [tensor for part in parts for tensor in _tensors(part)]


def _on_device(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), "on_stand_in", False)


def _placed(value, on_device=True):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(value):
            tensor.untyped_storage().on_stand_in = on_device
    return value


class StandIn(TorchFunctionMode):
    """`steps` counts the training steps that it watched, and `dtypes` has those of its convolutions' results."""

    def __init__(self):
        super().__init__()
        self.in_step, self.steps, self.dtypes, self.tf32 = False, 0, set(), set()

    def _wait(self, what):
        if self.in_step:
            raise DeviceFault(f"A training step waits for the host in {what}.")

    def _move(self, name, tensor, args, kwargs):
        copy = kwargs.pop("copy", False)
        if name != "to":
            args, kwargs = (name,), {"non_blocking": kwargs.get("non_blocking", False)}
        elif args and isinstance(args[0], Tensor):
            args = (CUDA if _on_device(args[0]) else "cpu", args[0].dtype)
        device, dtype, queued, layout = torch._C._nn._parse_to(*args, **kwargs)
        to_device = _on_device(tensor) if device is None else device.type == "cuda"
        if (moves := to_device != _on_device(tensor)) and not (queued and to_device):
            self._wait("a copy between devices")
        options = {
            "dtype": dtype or tensor.dtype,
            "copy": copy or moves,
            "memory_format": layout or torch.preserve_format,
        }
        return _placed(tensor.to(**options), to_device)

    def _index(self, name, tensor, index, *value):
        indices = _tensors(index)
        if any(map(_on_device, indices)) and not _on_device(tensor):
            raise DeviceFault(f"Mixed devices: {name} of a host tensor with an index on the device.")
        fills = value and not isinstance(value[0], Tensor)
        counted = any(own.dtype == torch.bool and _on_device(own) for own in indices) and not fills
        if _on_device(tensor) and (counted or isinstance(index, list) or not all(map(_on_device, indices))):
            self._wait(f"{name} with a mask, or with an index from the host")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        tensors = _tensors((args, kwargs))
        there = [_on_device(tensor) for tensor in tensors]
        if name == "__get__" and any(there):
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return answers[key] if (key := func.__self__.__name__) in answers else _placed(func(*args))
        if name in ("to", "cpu", "cuda"):
            return self._move(name, args[0], args[1:], kwargs)
        target = None if kwargs.get("device") is None or name == "_parse_to" else torch.device(kwargs["device"]).type
        if target and name in ("as_tensor", "tensor") and isinstance(args[0], Tensor):
            return self._move("to", args[0], (), kwargs)
        if target == "cuda":
            if name in ("tensor", "as_tensor"):
                self._wait("a tensor made from host values")
            return _placed(func(*args, **kwargs | {"device": "cpu"}))
        if not any(there) or target or name in _ACROSS_DEVICES:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise DeviceFault("A device tensor cannot be turned into a NumPy array.")
        if name in _WAITS or (name == "where" and len(args) == 1):
            self._wait(name)
        if name in ("__getitem__", "__setitem__"):
            self._index(name, *args)
        elif name == "copy_":
            if not all(there) and not kwargs.get("non_blocking"):
                self._wait("a copy between devices")
            return func(*args, **kwargs)
        elif any(tensor.ndim and not on_device for tensor, on_device in zip(tensors, there, strict=True)):
            raise DeviceFault(f"Mixed devices in {name}.")
        result = _placed(func(*args, **kwargs))
        if name in ("conv2d", "conv3d"):
            self.dtypes.add((self.in_step, result.dtype))
            self.tf32.add((self.in_step, torch.backends.cudnn.allow_tf32))
        return result


@contextmanager
def stand_in(capability=(9, 0)):
    """While it is entered, `cuda` is the stand-in. Its autocast is the CPU's."""
    mode, run, autocast = StandIn(), SupervisedTrainer.run, torch.autocast.__init__
    is_enabled = torch.is_autocast_enabled

    def watched(trainer):
        trainer.add_event_handler(Events.GET_BATCH_COMPLETED, lambda: vars(mode).update(in_step=True))
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: vars(mode).update(in_step=False, steps=mode.steps + 1)
        )
        run(trainer)

    def on_cpu(context, device_type, dtype=None, **options):
        autocast(context, "cpu", dtype or (torch.float16 if device_type == "cuda" else None), **options)

    with (
        patch.object(SupervisedTrainer, "run", watched),
        patch.object(torch.autocast, "__init__", on_cpu),
        patch("torch.is_autocast_enabled", lambda *_: is_enabled("cpu")),
        patch("torch.cuda.get_device_capability", lambda *_: capability),
        mode,
    ):
        yield mode
