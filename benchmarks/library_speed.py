"""The FAS loss against a ResNet18 step, and ESAUCMetric against MONAI's ROCAUCMetric."""

from statistics import median

import fire
import timm
import torch
from monai.metrics import ROCAUCMetric
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import seconds
from fas_monai import ESAUCMetric, FASLossWrapper

BATCH, HISTORY, ROWS = 32, 1_000_000, 100_000


class Operations(TorchDispatchMode):
    """Counts what torch dispatches, views included."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def operations_per_step(shape=(16, 1), steps=2000, samples=10_000):
    """The mean from the first step on, forward and backward, with the wrapped loss and the periodic updates of beta.

    The groups and indices are on the host, as a loader gives them.
    """
    fas, operations = FASLossWrapper(torch.nn.BCEWithLogitsLoss(reduction="none"), 3, samples), Operations()
    for _ in range(steps):
        logits, labels = torch.randn(shape, requires_grad=True), torch.rand(shape).round()
        group, index = torch.randint(3, shape[:1]), torch.randint(samples, shape[:1])
        with operations:
            fas(logits, labels, group, index).backward()
    return operations.count / steps


def loss_speed(device):
    network = timm.create_model("resnet18", num_classes=1).to(device, memory_format=torch.channels_last)
    optimizer, plain = torch.optim.AdamW(network.parameters(), fused=True), torch.nn.BCEWithLogitsLoss()
    images = torch.randn(BATCH, 3, 224, 224).to(device, memory_format=torch.channels_last)
    labels, logits = (torch.rand(BATCH, 1, device=device) < 0.3).float(), torch.randn(BATCH, 1, device=device)
    wrapper = FASLossWrapper(torch.nn.BCEWithLogitsLoss(reduction="none"), 3, HISTORY).to(device)
    codes = {"group": torch.randint(3, (BATCH,)), "index": torch.randint(HISTORY, (BATCH,))}
    mixed = device != "cpu" or torch.cpu._is_avx512_bf16_supported()

    def fas(logits, labels):
        return wrapper(logits, labels, **codes)

    def steps(loss, count):
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autocast(images.device.type, torch.bfloat16, mixed):
                loss(network(images).float(), labels).backward()
            optimizer.step()

    count = 1 if device == "cpu" else 50
    step = median(seconds(lambda: steps(plain, count), device) for _ in range(3)) / count
    if device == "cpu":
        alone = median(seconds(lambda: fas(logits.requires_grad_(), labels).backward()) for _ in range(500))
        print(f"FAS takes {alone * 1e3:.2f} ms, forward and backward: {alone / step:.3%} of a step of {step:.2f} s.")
    else:
        weighted = median(seconds(lambda: steps(fas, count), device) for _ in range(3)) / count
        print(f"A step takes {step * 1e3:.2f} ms, and {weighted / step - 1:+.1%} with FAS.")


def metric_speed():
    labels, groups = (torch.rand(ROWS) < 0.1).float(), torch.randint(3, (ROWS,))
    scores = labels + torch.randn(ROWS)

    def run(metric, *columns):
        for batch in zip(*(column.split(1000) for column in columns), strict=True):
            metric(*batch)
        metric.aggregate()

    ours = median(seconds(lambda: run(ESAUCMetric(), scores, labels, groups)) for _ in range(3))
    theirs = median(seconds(lambda: run(ROCAUCMetric(), scores, labels)) for _ in range(3))
    print(f"ESAUCMetric takes {ours:.3f} s and ROCAUCMetric {theirs:.2f} s: {theirs / ours:.1f} times as fast.")


def main(device="cpu"):
    """The step is at batch 32 and 224 pixels, in bfloat16 where the device has it. The data are synthetic."""
    torch.manual_seed(0)
    print(f"FAS dispatches {operations_per_step():.1f} operations in a step of 16 samples, forward and backward.")
    loss_speed(device)
    metric_speed()


if __name__ == "__main__":
    fire.Fire(main)
