"""The look that all plots share."""

import io
import logging
import warnings
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers can tell apart. The dashes do that job on a grey printer.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#56606A"
SIGNATURE = "<!-- Drawn by fas_monai -->"
PDF_CREATOR = "Drawn by fas_monai"
_DASHES = ("-", "--", "-.", ":")


def plot_style() -> AbstractContextManager[None]:
    return matplotlib.rc_context(
        {
            "text.parse_math": False,  # A group may be named $x^$.
            "text.usetex": False,
            "svg.fonttype": "none",
            "svg.hashsalt": "fas_monai",
            "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
            "font.size": 9,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "legend.frameon": False,
        }
    )


def shortened(text: str, most: int = 44) -> str:
    """A user's text as a label of one line."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return text if len(text) <= most else f"{text[: most // 2]}\N{HORIZONTAL ELLIPSIS}{text[1 - most // 2 :]}"


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def new_figure(width: float, height: float, *, fitted: bool = True) -> Figure:
    """Fitting the margins to the labels draws the figure twice."""
    return Figure(figsize=(width, height), layout="constrained" if fitted else None)


def to_svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The viewer's fonts draw the text.
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "<svg" + text.getvalue().partition("<svg")[2].replace("</svg>", f"{SIGNATURE}</svg>")


def to_pdf(figure: Figure) -> bytes:
    content = io.BytesIO()
    logging.getLogger("fontTools").setLevel(logging.ERROR)  # It reports each step of embedding a font.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(content, format="pdf", dpi=300, metadata={"Creator": PDF_CREATOR, "CreationDate": None})
    return content.getvalue()
