"""A study's first screen: how good plain training is, for whom it is worse, and whether a method does better."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from fas_monai.audit.advice import as_typed
from fas_monai.audit.gaps import Gap
from fas_monai.audit.verdict import for_whom
from fas_monai.audit.wording import HOW_GOOD, LEVEL, MARGIN, WHAT_NEXT, Conclusion, brief, count
from fas_monai.core.errors import listing
from fas_monai.workflows.study.contrasts import SHOWN
from fas_monai.workflows.study.names import change, method_name, metric_name
from fas_monai.workflows.study.results import Results
from fas_monai.workflows.study.scoring import MEAN_GROUP_AUC, SENSITIVITY_RANGE
from fas_monai.workflows.study.sections import Section

_METHODS = "Does another method do better?"
_LEADS = {
    "better": "Better than plain training:",
    "worse": "Worse than plain training:",
    "traded": "A trade-off against plain training:",
}
_MOST_GAPS, _MOST_NAMED = 3, 2
_ADVISED_SEEDS = 5
_COUNTERPART = {"sensitivity": "specificity", "specificity": "sensitivity"}
_SUMMARIES = {MEAN_GROUP_AUC: "the groups' mean AUC", SENSITIVITY_RANGE: "the largest gap in sensitivity"}


def at_chance(results: Results) -> str:
    """A caution about the chosen runs that are at chance on validation, since comparisons of those mean nothing."""
    chosen = {t.run.name: cell for cell, trials in results.chosen.items() for t in trials if cell.fraction == 1}
    if not (weak := [cell for name, cell in chosen.items() if not results.beats_chance[name]]):
        return ""
    which = listing(dict.fromkeys(f"{cell.backbone} with {method_name(cell.method)}" for cell in weak), most=4)
    lead = "No run beats" if len(weak) == len(chosen) else f"{len(weak):,} of {len(chosen):,} chosen runs do not beat"
    return (
        f"{lead} chance on validation. The 95% interval of the AUC reaches 0.5 for {which}. "
        "Their differences may be noise alone."
    )


def cohort(section: Section) -> str:
    """Such as "900 images of 450 patients"."""
    row = section.test[*section.reference, "sensitivity", ""]
    return count(row.n, row.unit) + f" of {count(row.patients, 'patient')}" * bool(row.patients < row.n)


def _how_good(sections: Sequence[Section]) -> Conclusion:
    first = sections[0]
    backbone, method = first.reference
    seeds = first.test[backbone, method, "auc", ""].seeds
    text = f"The model is {backbone}" + ", the best backbone on validation," * (len(first.backbones) > 1)
    text += f" with {method_name(method)}, and looks for {first.finding}."
    text += f" Its figures are the mean of {seeds} seeds." if seeds > 1 else ""
    aucs = [
        (row.mean, section.finding)
        for section in sections[1:]
        if section.attribute == first.attribute and (row := section.test.get((backbone, method, "auc", "")))
    ]
    if aucs:
        ends = dict.fromkeys(f"{brief('auc', auc)} for {finding}" for auc, finding in (min(aucs), max(aucs)))
        text += f" The other AUCs range from {' to '.join(ends)}." if len(ends) > 1 else f" The AUC is {min(ends)}."
    return Conclusion("fact", "", text, heading=HOW_GOOD)


def _is_better(comparisons: pd.DataFrame) -> pd.Series:
    return (comparisons["difference"] > 0) != (comparisons["metric"] == SENSITIVITY_RANGE)


def _shown(comparisons: pd.DataFrame) -> pd.DataFrame:
    """The differences beyond chance, each with its `kind`, and the `other_` of sensitivity and specificity.

    A threshold trades one of those for the other, so a change that Youden's index does not follow is a trade-off.
    """
    keys = ["backbone", "attribute", "view", "method", "group", "metric"]
    others = comparisons[comparisons["metric"].isin(_COUNTERPART)].replace({"metric": _COUNTERPART})
    others = others.set_index(keys)[["difference", "ci_low", "ci_high"]].add_prefix("other_").reset_index()
    shown = comparisons[comparisons["verdict"].isin(SHOWN)].merge(others, "left", keys)
    is_traded = shown["difference"] * (shown["difference"] + shown["other_difference"]) <= 0
    return shown.assign(kind=_is_better(shown).map({True: "better", False: "worse"}).mask(is_traded, "traded"))


def _described(rows: pd.DataFrame, sections: Sequence[Section]) -> str:
    """From the surest. It names the backbone, the attribute and the finding where the study has several."""
    by_key = {(section.attribute, section.view): section for section in sections}

    def one(row: Any) -> str:
        section = by_key[row.attribute, row.view]
        where = [row.backbone] * (len(section.backbones) > 1) + [f"by {section.name}"] * (len(sections) > 1)
        name = method_name(row.method) + f" ({', '.join(where)})" * bool(where)
        difference = change(row.metric, row.difference, row.ci_low, row.ci_high)
        if pd.notna(row.other_difference):
            other = change(row.metric, row.other_difference, row.other_ci_low, row.other_ci_high)
            difference += f", with {other} in {_COUNTERPART[row.metric]}"
        return f"{name} in {metric_name(row.metric, row.group)}, {difference}"

    rows = rows.sort_values(["p_holm", "p_bootstrap"], kind="stable")
    more = f"; and {len(rows) - _MOST_NAMED:,} more in the tables" * (len(rows) > _MOST_NAMED)
    return f"{'; '.join(map(one, rows[:_MOST_NAMED].itertuples()))}{more}."


def _leading_rival(section: Section) -> str:
    """What the method that was best on validation does to two summaries of the groups."""
    rival = next(iter(section.rivals), ("", ""))
    rows = [row for metric in _SUMMARIES if (row := section.changes.get((*rival, metric, "")))]
    changes = [f"{_SUMMARIES[r.metric]} by {change(r.metric, r.difference, r.ci_low, r.ci_high)}" for r in rows]
    best = ", the best on validation," * (len(section.rivals) > 1)
    limit = "These intervals leave out the noise of training"
    limit += ", and a group has too few cases." if any(row.verdict == "too few cases" for row in rows) else "."
    return f"{method_name(rival[1])}{best} changes {', and '.join(changes)}. {limit}" * bool(changes)


def _methods(sections: Sequence[Section], comparisons: pd.DataFrame) -> Iterator[Conclusion]:
    if comparisons.empty:
        yield Conclusion("fact", "", "No method is compared with plain training.", heading=_METHODS)
        return
    shown = _shown(comparisons)
    for kind, lead in _LEADS.items():
        if len(rows := shown[shown["kind"] == kind]):
            yield Conclusion("shown", lead, _described(rows, sections), heading=_METHODS)
    if shown.empty:
        text = f"from plain training, which is no proof that none does. {_leading_rival(sections[0])}"
        yield Conclusion("open", "No method is shown to differ", text.strip(), heading=_METHODS)


def _command(name: str, section: Section, model: tuple[str, str]) -> str:
    run = as_typed(section.run(model).folder.path)
    return f"fas-monai {name} {run} --groups {shlex.quote(section.attribute)} --out {name}"


def _next_step(sections: Sequence[Section], comparisons: pd.DataFrame, gaps: list[list[Gap]]) -> Conclusion:
    def advice(lead: str, text: str, command: str = "") -> Conclusion:
        return Conclusion("fact", lead, text, heading=WHAT_NEXT, command=command)

    first, seeds = sections[0], len(sections[0].results.grid.study.seeds)
    if not first.results.beats_chance[first.run(first.reference).name]:
        return advice(
            "Get a model that beats chance first.", "Train for longer or on more images, or try another backbone."
        )
    if len(gains := _shown(comparisons).query("kind == 'better'")):
        best = gains.loc[gains["p_holm"].idxmin()]
        section = next(s for s in sections if (s.attribute, s.view) == (best["attribute"], best["view"]))
        rows = comparisons.merge(best[["backbone", "attribute", "method"]].to_frame().T)
        has_losses = (rows["verdict"].str.contains("higher|lower") & ~_is_better(rows)).any()
        name, command = method_name(best["method"]), _command("audit", section, (best["backbone"], best["method"]))
        lead = f"Weigh the gains of {name} against its losses," if has_losses else f"Consider {name},"
        return advice(lead, "and confirm the gains on new patients. Audit one of its runs:", command)
    if seeds < _ADVISED_SEEDS and ((comparisons["p_bootstrap"] < LEVEL) & _is_better(comparisons)).any():
        text = (
            f"With {count(seeds, 'seed')}, a possible gain cannot be told from the noise of training. List "
            f"{_ADVISED_SEEDS} or more under `seeds` and repeat the command, which keeps the finished runs."
        )
        return advice("Add seeds.", text)
    for section, of_attribute in zip(_of_first_view(sections), gaps, strict=True):
        if any(gap.kind == "shown" for gap in of_attribute):
            command = _command("explain", section, section.reference)
            return advice("Look for the gap's cause,", "since no method is shown to close it:", command)
    if any(gap.kind == "open" for of_attribute in gaps for gap in of_attribute):
        folds = " `folds: 5` tests every patient of the manifest once." * (not first.results.grid.study.folds)
        return advice("Test on more patients", f"before you conclude that the groups are served alike.{folds}")
    return advice("Nothing here calls for another method.", "Confirm the model on new patients.")


def _of_first_view(sections: Sequence[Section]) -> list[Section]:
    return [section for section in sections if section.view == sections[0].view]


def study_verdict(sections: Sequence[Section], comparisons: pd.DataFrame) -> tuple[list[Conclusion], list[Conclusion]]:
    """The verdict, and the lines on gaps for which it has no room."""
    gaps = [section.gaps() for section in _of_first_view(sections)]
    whom = list(for_whom(gaps, [section.attribute_name for section in sections], MARGIN))
    methods, step = list(_methods(sections, comparisons)), _next_step(sections, comparisons, gaps)
    room = _MOST_GAPS + 1 - len(methods)
    return [_how_good(sections), *whom[:room], *methods, step], whom[room:]
