"""A run's figures for each epoch: as a table, as curves and for TensorBoard."""

import time

import pandas as pd
from matplotlib.ticker import MaxNLocator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from fas_monai.drawing import line_style, new_figure, plot_style, to_svg
from fas_monai.files import replacing, write_text
from fas_monai.runs.folder import RunFolder
from fas_monai.tables.status import marked_synthetic
from fas_monai.tables.writing import write_csv


def write_history(history: list[dict[str, float]], folder: RunFolder, curves: bool) -> None:
    table = pd.DataFrame(history)
    write_csv(marked_synthetic(table) if (folder.read_record() or {}).get("synthetic") else table, folder.history)
    _log_epoch(history[-1], folder)
    if curves:
        _draw(table, folder)


def _log_epoch(row: dict[str, float], folder: RunFolder) -> None:
    """A whole file for each epoch. `SummaryWriter` appends from a thread, and would log a repeated epoch twice."""
    values = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "epoch"]
    event = Event(wall_time=time.time(), step=row["epoch"], summary={"value": values})
    path = folder.tensorboard / f"events.out.tfevents.epoch{row['epoch']:06d}.fas_monai"
    with replacing(path) as scratch, scratch.open("wb") as file:
        RecordWriter(file).write(event.SerializeToString())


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
        write_text(folder.curves, to_svg(figure))
