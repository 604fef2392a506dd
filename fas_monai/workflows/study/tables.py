"""The layout of the tables in a study's page and in the terminal."""

from typing import NamedTuple

import pandas as pd

from fas_monai.audit.verdict import HEADLINE
from fas_monai.audit.wording import NAMES, count, ends, number
from fas_monai.workflows.study.names import TITLES, method_name
from fas_monai.workflows.study.outside import CHANGE
from fas_monai.workflows.study.scoring import KAPPA, MEAN_GROUP_AUC, SENSITIVITY_RANGE
from fas_monai.workflows.study.sections import Section

_SUMMARIES = {
    MEAN_GROUP_AUC: "Every group counts alike, whatever its size.",
    "worst_group_auc": "The lowest of the groups' AUCs.",
    "es_auc": "The equity-scaled AUC: everyone's AUC, lowered by each group's distance from it.",
    SENSITIVITY_RANGE: "The highest group's minus the lowest group's. Lower is fairer.",
    KAPPA: "How well each image's predicted grade agrees with its true one. 0 is chance.",
}


class Block(NamedTuple):
    """A row for each model. `keys` has the metric and the group of each column."""

    heading: str
    remark: str
    keys: list[tuple[str, str]]


def by_group(section: Section) -> list[Block]:
    blocks = []
    for group in section.groups:
        row = section.test.get((*section.reference, "sensitivity", group))
        remark = f"{row.positives:,} of {count(row.n, row.unit)} with {section.finding}" if row else ""
        blocks.append(Block(group or "Everyone", remark, [(metric, group) for metric in HEADLINE]))
    return blocks


def summaries(section: Section) -> list[Block]:
    present = {metric for _, _, metric, _ in section.test}
    return [
        Block(TITLES[metric], meaning, [(metric, "")]) for metric, meaning in _SUMMARIES.items() if metric in present
    ]


def side_by_side(sites: pd.DataFrame, section: Section) -> pd.DataFrame:
    """A row for each model and side. A cell's second line is its interval."""
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for row in of_section(sites, section).itertuples():
        names = {"Model": f"{row.backbone}, {method_name(row.method)}", "Left out": row.left_out, "Tested": row.side}
        cells, sign = rows.setdefault(tuple(names.values()), names), "+" * (row.side == CHANGE)
        cells[NAMES[row.metric]] = f"{number(row.mean, sign)}\n{ends(row.ci_low, row.ci_high, sign)}"
        if row.side != CHANGE and row.metric != "sensitivity":
            which = "Gradable" if row.metric == "auc" else "All"
            cells[f"{which} {row.unit}s"] = f"{row.n:,}\n{row.positives:,} positive"
    return pd.DataFrame(rows.values()).fillna("")


def of_section(sites: pd.DataFrame, section: Section) -> pd.DataFrame:
    return sites[(sites["attribute"] == section.attribute) & (sites["view"] == section.view)]


def as_text(section: Section) -> str:
    """The main table, with the 95% intervals."""
    rows = []
    for block in by_group(section):
        for backbone, method in section.models:
            cells = {"Group": block.heading} | ({"Backbone": backbone} if len(section.backbones) > 1 else {})
            cells["Method"] = method
            for row in filter(None, (section.test.get((backbone, method, *key)) for key in block.keys)):
                cells[NAMES[row.metric]] = f"{number(row.mean)} ({ends(row.ci_low, row.ci_high)})".removesuffix(" ()")
            rows.append(cells)
    return pd.DataFrame(rows).fillna("").to_string(index=False)
