"""A run's metrics for each epoch: as a table, as curves and for TensorBoard."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from matplotlib.ticker import MaxNLocator
from torch.utils.tensorboard import SummaryWriter

from fas_monai.core.files import write_text
from fas_monai.core.plots import line_style, new_figure, plot_style, to_svg
from fas_monai.runs.folder import RunFolder
from fas_monai.tables.status import marked_synthetic
from fas_monai.tables.writing import write_csv


def write_history(history: list[dict[str, float]], folder: RunFolder, curves: bool) -> None:
    table = pd.DataFrame(history)
    record = folder.read_record()
    write_csv(marked_synthetic(table) if record and record.synthetic else table, folder.history)
    if curves:
        _draw(table, folder)


@contextmanager
def tensorboard(folder: Path, history: Sequence[dict[str, float]]) -> Iterator[SummaryWriter]:
    """A writer that starts with the history so far. The events of a killed run may lack an epoch or repeat one."""
    for path in folder.glob("events.out.tfevents*"):
        path.unlink()
    with SummaryWriter(folder) as writer:
        for row in history:
            log_epoch(writer, row)
        yield writer


def log_epoch(writer: SummaryWriter, row: dict[str, float]) -> None:
    for name in row.keys() - {"epoch"}:
        writer.add_scalar(name, row[name], row["epoch"])
    writer.flush()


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
                axes.plot(table.set_index("epoch")[name].dropna(), marker=".", label=name, **line_style(i))
            axes.set(title=title, xlabel="Epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.legend()
        write_text(folder.curves, to_svg(figure))
