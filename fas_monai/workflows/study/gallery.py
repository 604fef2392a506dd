"""A study's plots as files for a paper."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from fas_monai.core.errors import InputError
from fas_monai.core.plots import to_pdf, to_svg
from fas_monai.core.written import WrittenFiles

FOLDER = "plots"
_KINDS = "methods|backbones|trade_off|sample_size|outside|umap_[0-9]+"
_NAME = re.compile(rf"[0-9]+_[a-z0-9-]*_({_KINDS})\.(svg|pdf)")


class Gallery:
    """Refuses a folder in which a file that we did not write has a name like those of ours.

    Attributes:
        files: what to write, by its path in the study's folder. It is None for a plot of an earlier report.
    """

    def __init__(self, out: Path) -> None:
        folder = out / FOLDER
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is in the way of the study's folder of plots. Move it.")
        earlier = [f"{FOLDER}/{path.name}" for path in folder.glob("*") if _NAME.fullmatch(path.name.lower())]
        if foreign := WrittenFiles(out, "report").foreign(earlier):
            raise InputError(f"The report could replace {out / foreign[0]}, which fas_monai did not write. Move it.")
        self.files: dict[str, str | bytes | None] = dict.fromkeys(earlier)

    def add(self, section: int, title: str, kind: str, figure: Figure) -> str:
        """Returns the SVG for the page. The section's number keeps file names unique when titles are similar."""
        stem = f"{FOLDER}/{section}_{re.sub('[^a-z0-9]+', '-', title.lower()).strip('-')[:60]}_{kind}"
        if figure.get_layout_engine():  # A forest plot has no room for a title, and names its attribute itself.
            figure.suptitle(f"By {title}")
        svg = self.files[f"{stem}.svg"] = to_svg(figure)
        figure.set_layout_engine("none")  # The margins are fitted now.
        self.files[f"{stem}.pdf"] = to_pdf(figure)
        return svg
