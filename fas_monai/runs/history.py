"""A run's figures for each epoch: as a table, as curves and for TensorBoard."""

import pandas as pd
from matplotlib.ticker import MaxNLocator
from torch.utils.tensorboard import SummaryWriter

from fas_monai.drawing import line_style, new_figure, plot_style, to_svg
from fas_monai.runs.folder import RunFolder
from fas_monai.tables.writing import write_csv


def write_history(history: list[dict[str, float]], folder: RunFolder, curves: bool) -> None:
    table = pd.DataFrame(history)
    write_csv(table, folder.history)
    with SummaryWriter(str(folder.tensorboard)) as writer:
        for name, value in history[-1].items():
            if name != "epoch":
                writer.add_scalar(name, value, history[-1]["epoch"])
    if curves:
        _draw(table, folder)


def _draw(table: pd.DataFrame, folder: RunFolder) -> None:
    panels = {
        "Training loss": [name for name in table if name in ("train_loss", "fas_unweighted_loss")],
        "Validation": [name for name in table if name.startswith("val_") and table[name].notna().any()],
        "Mean weight": [name for name in table if name.startswith("fas_weight_")],
    }
    panels = {title: names for title, names in panels.items() if names}
    with plot_style():
        figure = new_figure(4 * len(panels), 3.4)
        for axes, (title, names) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
            for i, name in enumerate(names):
                axes.plot(table["epoch"], table[name], marker=".", label=name, **line_style(i))
            axes.set(title=title, xlabel="Epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()
        folder.curves.write_text(to_svg(figure), encoding="utf-8")
