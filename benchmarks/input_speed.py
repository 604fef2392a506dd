"""The bundles' input pipeline after the first epoch, against MONAI's data sets with the same augmentation."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import fire
import pandas as pd
from monai import data, transforms

from benchmarks.harness import components, seconds, write_images

INPUTS = {"fundus_resnet_fas": ((2048, 2048), [224, 224]), "oct_resnet_fas": ((128, 200, 200), [32, 64, 64])}


def stock_transforms(size, augment):
    load = transforms.LoadImaged("image", ensure_channel_first=True)
    return transforms.Compose(
        [load, transforms.Resized("image", size), transforms.NormalizeIntensityd("image"), *augment]
    )


def epoch(loader, prepare):
    for batch in loader:
        prepare(batch)


def compare(bundle, folder, images, device):
    shape, size = INPUTS[bundle]
    manifest = write_images(folder, shape, images)
    part = components(bundle, manifest, image_size=size, pretrained=False, device=device, num_workers=0)
    items, ours, stock = part("train#dataset#data"), part("train#dataloader"), stock_transforms(size, part("augment"))
    peers = {
        "Dataset": data.Dataset(items, stock),
        "PersistentDataset": data.PersistentDataset(items, stock, folder / "persistent"),
        "CacheDataset": data.CacheDataset(items, stock, progress=False),
    }
    epochs = {"fas_monai": partial(epoch, ours, partial(part("train#augmentation"), device=device))}
    for name, dataset in peers.items():
        loader = data.DataLoader(dataset, batch_size=ours.batch_size, shuffle=True, pin_memory=ours.pin_memory)
        epochs[name] = partial(epoch, loader, lambda batch: batch["image"].to(device))
    epochs["PersistentDataset"]()
    rates = {
        name: images / median(seconds(run, device) for _ in range(1 if name == "Dataset" else 15))
        for name, run in epochs.items()
    }
    return [
        {"bundle": bundle, "pipeline": n, "images_a_second": r, "ours_is_times": rates["fas_monai"] / r}
        for n, r in rates.items()
    ]


def main(images=48, device="cpu"):
    """Every pipeline runs in this one process, on synthetic JPEGs of 2,048 pixels and volumes of 128 x 200 x 200."""
    with tempfile.TemporaryDirectory() as root:
        rows = [row for bundle in INPUTS for row in compare(bundle, Path(root, bundle), images, device)]
    print(pd.DataFrame(rows).round(1).to_string(index=False))


if __name__ == "__main__":
    fire.Fire(main)
