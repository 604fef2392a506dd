"""A linear model on synthetic data whose minority has its signal in another feature."""

import fire
import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from fas_monai import FASLossWrapper, compute_es_auc

SCHEDULES = {32: (0.01, 10), 2: (0.002, 5)}  # batch size: learning rate and epochs


def sample(size, rng, gap):
    label, group = rng.random(size) < 0.3, (rng.random(size) < 0.08).astype(int)
    features = rng.standard_normal((size, 8))
    features[np.arange(size), group * gap] += 2 * (label - 0.5)
    return torch.tensor(features).float(), torch.tensor(label).float(), torch.tensor(group)


def train_and_test(mode, seed, batch_size=32, gap=True):
    """The AUC, the minority's AUC and the ES-AUC on 40,000 fresh samples."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    x, y, group = sample(4000, rng, gap)
    model, loss = torch.nn.Linear(8, 1), torch.nn.BCEWithLogitsLoss(reduction="none")
    fas = None if mode == "plain" else FASLossWrapper(loss, 2, len(x), mode=mode)
    rate, epochs = SCHEDULES[batch_size]
    optimizer = torch.optim.Adam([*model.parameters(), *(fas.parameters() if fas else ())], rate)
    for _ in range(epochs):
        for index in torch.randperm(len(x)).split(batch_size):
            logits = model(x[index])[:, 0]
            optimizer.zero_grad()
            (fas(logits, y[index], group[index], index) if fas else loss(logits, y[index]).mean()).backward()
            optimizer.step()
    x, y, group = sample(40_000, rng, gap)
    score = model(x)[:, 0].detach()
    return roc_auc_score(y, score), roc_auc_score(y[group == 1], score[group == 1]), compute_es_auc(score, y, group)


def mean_of_seeds(mode, batch_size=32, gap=True, seeds=3):
    runs = [train_and_test(mode, seed, batch_size, gap) for seed in range(seeds)]
    return dict(zip(("auc", "minority_auc", "es_auc"), np.mean(runs, axis=0), strict=True))


def main(seeds=3):
    torch.set_num_threads(1)
    cases = [(mode, 32, True) for mode in ("plain", "error", "divergence", "released")]
    cases += [(mode, *rest) for rest in ((2, True), (32, False)) for mode in ("plain", "error")]
    rows = [{"training": m, "batch": b, "gap": gap, **mean_of_seeds(m, b, gap, seeds)} for m, b, gap in cases]
    print(pd.DataFrame(rows).round(3).to_string(index=False))


if __name__ == "__main__":
    fire.Fire(main)
