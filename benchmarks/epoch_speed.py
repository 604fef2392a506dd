"""A whole epoch of each bundle, with its validation, against the bare network and stock MONAI."""

import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path

import fire
import pandas as pd
import timm
import torch
from ignite.engine import Events
from ignite.handlers import Timer
from monai import data
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import ValidationHandler

from benchmarks.harness import components, seconds, write_images
from benchmarks.input_speed import stock_transforms
from fas_monai.core.backends import for_training, full_precision

# Training images: an epoch then takes up to a minute on one core.
ON_CPU = {"fundus_resnet_fas": 640, "fundus_densenet_fas": 256, "oct_resnet_fas": 128, "oct_densenet_fas": 80}
ON_GPU = {"fundus_resnet_fas": 2048, "fundus_densenet_fas": 1024, "oct_resnet_fas": 48, "oct_densenet_fas": 48}
VALIDATION = 0.15  # As many for each training image as in ODIR-5K.


def _half(inferer):
    return torch.float16 if inferer.cuda_amp else torch.bfloat16


def bare(part, device):
    """Yields the time of each half of the same steps and forward passes, on tensors that are in place."""
    network, inferer, loader = deepcopy(part("network")), part("train#inferer"), part("train#dataloader")
    images, labels = part("train#augmentation")(next(iter(loader)), device)
    held_out = [batch["image"].to(device) for batch in part("validate#dataloader")]
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    scaler = torch.amp.GradScaler(enabled=inferer.cuda_amp)

    def run(steps, batches):
        network.train()
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(images.device.type, _half(inferer), inferer.cuda_amp or inferer.bfloat16):
                loss = torch.nn.functional.binary_cross_entropy_with_logits(network(images), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        network.eval()
        with torch.no_grad(), full_precision():
            for batch in batches:
                network(batch)

    run(2, held_out[:1])
    for half in (0, 1):
        yield seconds(partial(run, len(range(half, len(loader), 2)), held_out[half::2]), device)


def last_epoch(trainer, device):
    """Its seconds, with its validation. On a GPU an earlier one starts the workers and lets cuDNN choose."""
    clock = Timer()
    trainer.add_event_handler(Events.EPOCH_STARTED, clock.reset)
    # The last checkpoint is left out: in a longer run it is written beside the next epoch.
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: (seconds(int, device), clock.pause()))
    trainer.run()
    return clock.value()


def stock(part, device):
    """A stock bundle on MONAI's fastest data set: as it comes on a CPU, and on a GPU tuned in every usual way."""
    network, settings, tuned = deepcopy(part("network")), part("settings"), device != "cpu"
    if not tuned:
        network.to(memory_format=torch.contiguous_format).is_2d = False  # It would turn its input to channels-last.

    def loader(split, augment):
        transform = stock_transforms(settings.image_size, augment)
        dataset = data.CacheDataset(part(f"{split}#dataset#data"), transform, progress=False)
        options = {"batch_size": settings.batch_size, "pin_memory": tuned, "persistent_workers": tuned}
        return data.DataLoader(dataset, settings.num_workers, **options)

    fast = {
        "amp": tuned,
        "amp_kwargs": {"dtype": _half(part("train#inferer"))},
        "non_blocking": tuned,
        "decollate": not tuned,
    }
    validation = ValidationHandler(1, SupervisedEvaluator(device, loader("validate", []), network, **fast))
    optimizer, loss = torch.optim.AdamW(network.parameters(), fused=tuned), torch.nn.BCEWithLogitsLoss()
    parts = device, settings.epochs, loader("train", part("augment")), network, optimizer, loss
    return last_epoch(SupervisedTrainer(*parts, train_handlers=[validation], **fast), device)


def compare(bundle, folder, images, device):
    on_gpu, kind, backbone = device != "cpu", *bundle.split("_")[:2]
    shape = {"fundus": (224, 224) if on_gpu else (320, 320), "oct": (128, 200, 200) if on_gpu else (32, 64, 64)}[kind]
    manifest = write_images(folder, shape, images, max(round(VALIDATION * images), 4))
    flags = {"image_size": list(shape), "epochs": 1 + on_gpu, "device": device}
    if kind == "fundus":  # Random weights in place of ImageNet's, so that the early layers can be fixed, offline.
        torch.save(
            timm.create_model({"resnet": "resnet18", "densenet": "densenet121"}[backbone]).state_dict(), folder / "w.pt"
        )
        flags |= {"weights": str(folder / "w.pt"), "freeze_early": True}
    else:
        flags |= {"pretrained": False, **({"batch_size": 2} if on_gpu else {})}
    part = components(bundle, manifest, **flags)
    trainer, halves, waiting = part("train#trainer"), bare(part, device), Timer()
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: waiting.reset().pause())
    trainer.add_event_handler(Events.GET_BATCH_STARTED, waiting.resume)
    trainer.add_event_handler(Events.GET_BATCH_COMPLETED, waiting.pause)
    alone = next(halves)  # One half before the epoch and one after it, so that a drift in speed cancels.
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    ours = last_epoch(trainer, device)
    peak = torch.cuda.max_memory_allocated(device) if on_gpu else None  # With the bare network and its inputs.
    alone += next(halves)
    row = {"bundle": bundle, "images": images, "images_a_second": images / ours, "share_of_bare_speed": alone / ours}
    row["waiting_for_input"] = waiting.value() / ours
    if on_gpu:
        row["peak_gb"] = peak / 1e9
    return row | ({"times_stock": stock(part, device) / ours} if bundle == "fundus_resnet_fas" else {})


def main(device="cpu", *bundles):
    """On a CPU the synthetic images have the bundles' sizes, and on CUDA the paper's: 224 x 224 and 128 x 200 x 200."""
    with tempfile.TemporaryDirectory() as root, for_training(repeatable=False):
        counts = ON_CPU if device == "cpu" else ON_GPU
        rows = [compare(bundle, Path(root, bundle), counts[bundle], device) for bundle in bundles or counts]
    print(pd.DataFrame(rows).round(3).to_string(index=False))


if __name__ == "__main__":
    fire.Fire(main)
