"""A 2D backbone on each B-scan of a volume, with pooling over the B-scans."""

import math

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# The most that pass the backbone at once. DenseNet121 then holds about 1.5 GB of activations in training.
_PIXELS = 2**19


def _pooled(features: Tensor) -> Tensor:
    """From (..., B-scans, width). Oedema lies in a few B-scans, and the maximum finds it where the mean drowns it."""
    return torch.cat([features.mean(dim=-2), features.amax(dim=-2)], dim=-1)


class PooledBScans(nn.Module):
    """From (N, 1, B-scans, rows, columns) to the mean and the maximum of each volume's features, (N, 2 * width).

    The pooling has no weights, so a frozen backbone's pooled features can be cached. B-scans of NaN, which pad the
    shorter volumes of a batch, are left out. TorchScript and ONNX take any number of B-scans, but no padding.

    Args:
        adapter: from a picture of three channels to the network's input.
        network: from that to its features.
    """

    def __init__(self, adapter: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.adapter, self.network = adapter, network.to(memory_format=torch.channels_last)

    def _encode(self, scans: Tensor) -> Tensor:
        pictures = self.adapter(scans[:, None].expand(-1, 3, -1, -1))
        return self.network(pictures.contiguous(memory_format=torch.channels_last)).flatten(1)

    @torch.jit.unused
    def _encode_in_chunks(self, scans: Tensor) -> Tensor:
        """Gradient checkpointing holds one chunk's activations at a time, for the cost of a second forward pass."""
        count = min(math.ceil(scans.numel() / _PIXELS), len(scans))
        if count == 1:
            return self._encode(scans)
        # Each chunk takes from all the volumes, so that batch normalisation sees more than one.
        chunks = [torch.arange(start, len(scans), count, device=scans.device) for start in range(count)]
        if torch.is_grad_enabled():
            features = [checkpoint(self._encode, scans[rows], use_reentrant=False) for rows in chunks]
        else:
            features = [self._encode(scans[rows]) for rows in chunks]
        return torch.cat(features)[torch.cat(chunks).argsort()]

    @torch.jit.unused
    def _pool_padded(self, volumes: Tensor) -> Tensor:
        is_scan = ~volumes.isnan().flatten(2).all(dim=2)
        features = self._encode_in_chunks(volumes[is_scan])
        return torch.stack([_pooled(part) for part in features.split(is_scan.sum(dim=1).tolist())])

    def forward(self, image: Tensor) -> Tensor:
        volumes = image[:, 0]
        if not torch.jit.is_scripting():  # noqa: SIM102, as TorchScript skips only a branch of this very form.
            if not torch.jit.is_tracing() and not torch.compiler.is_exporting():
                return self._pool_padded(volumes)
        features = self._encode(volumes.flatten(0, 1))
        return _pooled(features.reshape(volumes.shape[0], volumes.shape[1], features.shape[1]))
