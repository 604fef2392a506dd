"""A model's predictions and a reader's yes or no as one set of cases."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fas_monai.audit.cases import Cases, Predictions, open_table, patient_column, read_cases, rows_of_split
from fas_monai.audit.options import CompareOptions
from fas_monai.audit.pairing import in_a_fixed_order, unique_ids
from fas_monai.audit.wording import count
from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.tables.attributes import columns_of
from fas_monai.tables.cells import report_cells
from fas_monai.tables.eyes import may_name_eyes
from fas_monai.tables.labels import FAULTY, UNGRADABLE, Classes, is_unlabelled, label_keys
from fas_monai.tables.patients import may_name_patients
from fas_monai.tables.reading import Table, column_key, read_table
from fas_monai.tables.splits import find_split, read_split
from fas_monai.tables.units import read_units

_OF_A_MODEL = ("score", "threshold", "decision")
_REFERRALS = {r"^refer(red|r?able)?$": "yes", r"^(no|non|not|do not)[ _-]?refer(red|r?able|ral)?$": "no"}


@dataclass(frozen=True)
class Reader:
    """`side` is 0 for the first table and 1 for the second. `flags` are those given, with the model's as an audit's."""

    side: int
    column: str
    is_guessed: bool
    flags: dict[str, Any]


def _answers(column: pd.Series) -> np.ndarray:
    return Classes().read(label_keys(column).replace(_REFERRALS, regex=True), Problems(""))


def _is_yes_or_no(column: pd.Series) -> bool:
    head = column.head(1000)  # Scores show themselves at once, and reading them all as words is slow.
    return FAULTY not in _answers(head) and FAULTY not in (answers := _answers(column)) and bool(answers.max() >= 0)


def _read_answers(column: pd.Series, problems: Problems) -> np.ndarray:
    """1, 0, and NaN for ungradable or no answer."""
    answers = _answers(column)
    report_cells(column[answers == FAULTY], problems, "not an answer such as yes or no, 1 or 0, or ungradable")
    return np.where(answers == UNGRADABLE, np.nan, answers)


def _open(data: Predictions, name: str, columns: list[str], encoding: str | None, *, whole: bool) -> Table:
    if isinstance(data, pd.DataFrame):
        return Table.from_frame(data, name)
    return read_table(data, columns, keep=lambda *_: whole, encoding=encoding)


def _of_side(given: dict[str, Any], side: int) -> dict[str, Any]:
    """The score, threshold and decision of one table. The second table's default to the first's."""
    first, second = ({name: given.get(name + suffix) for name in _OF_A_MODEL} for suffix in ("", "_b"))
    if not side:
        return first
    has_rule = second["threshold"] is not None or second["decision"]
    return (second if has_rule else first) | {"score": second["score"] or first["score"]}


def _named_reader(tables: list[Table], given: dict[str, Any]) -> int:
    """The reader's table has the column of --reader. If both have it, the model's is the one with the scores."""

    def has(side: int, name: str | None) -> bool:
        return bool(name and tables[side].find(name))

    return max((1, 0), key=lambda side: (has(side, given["reader"]), not has(side, _of_side(given, side)["score"])))


def _unnamed_reader(table: Table, side: int, given: dict[str, Any], *, one_table: bool) -> str | None:
    """The column of a table that has decisions and no scores of its own."""
    flags, shares_a_name = _of_side(given, side), not given.get("score_b")
    score, decision = (flags[name] and table.find(flags[name]) for name in ("score", "decision"))
    if one_table and shares_a_name:  # The scores belong to whichever has another rule than this decision.
        has_two_rules = given.get("decision_b") or given.get("threshold_b") is not None
        return decision if has_two_rules else None
    if not score:  # Scores that were named for this table alone are misspelt, and are refused when it is read.
        return decision if shares_a_name or not flags["score"] else None
    return (decision or score) if _is_yes_or_no(table.column(score)) else None


def find_reader(
    sources: list[Predictions], scores_of_runs: list[str | None], given: dict[str, Any], *, one_table: bool
) -> Reader | None:
    """The reader of --reader, or else whichever table gives only yes or no, the second before the first."""
    flags = given | {"score": given.get("score") or next(filter(None, scores_of_runs), None)}
    names = [flags.get(name) for name in ("id", "label", "reader", "score", "score_b", "decision", "decision_b")]
    columns, encoding = [str(name) for name in names if name], given.get("encoding")
    tables = [_open(data, "The table", columns, encoding, whole=False) for data in sources[: 2 - one_table]]
    tables *= 1 + one_table
    if column := given.get("reader"):
        side = _named_reader(tables, flags)
    else:
        # A run's folder holds a model, though a column that it copied from its manifest may be a reader's.
        sides = [side for side in (1, 0) if not scores_of_runs[side] or (one_table and side)]
        found = {side: _unnamed_reader(tables[side], side, flags, one_table=one_table) for side in sides}
        side, column = next(((side, column) for side, column in found.items() if column), (0, None))
        if not column:
            return None
    model, other = _of_side(given, 1 - side), _of_side(given, side)
    if one_table or not tables[1 - side].find(column):  # The second table's flags default to the reader's column.
        model = {name: None if column_key(value) == column_key(column) else value for name, value in model.items()}
    if given.get("reader"):  # There is one model, so the flags of either table are its own.
        rule = model if model["threshold"] is not None or model["decision"] else other
        model = rule | {"score": model["score"] or other["score"]}
    if not (model["score"] or scores_of_runs[1 - side]):
        model["score"] = model["decision"]
    rest = {name: value for name, value in given.items() if name.removesuffix("_b") not in _OF_A_MODEL}
    return Reader(side, column, not given.get("reader"), rest | model | {"reader": column})


def _joined(model: Table, reader: Table, all_ids: pd.Series, options: CompareOptions) -> tuple[Table, pd.Series, int]:
    """The model's table with the columns that only the reader's has, its answers, and how many have no prediction."""
    problems = Problems(reader.source)
    ids = unique_ids(reader, str(options.id), problems)
    problems.raise_any()
    rows = pd.Index(ids).get_indexer(all_ids[model.frame.index])
    if (rows < 0).all():
        ours, theirs = (listing(map(repr, some), most=3) for some in (all_ids[model.frame.index], ids))
        raise InputError(
            f"No value of '{options.id}' matches: {model.source} has {ours}, and {reader.source} {theirs}."
        )
    is_extra = ~ids.isin(all_ids).to_numpy() & ~is_unlabelled(reader.column(str(options.reader)), [])
    model, reader = model.select(rows >= 0), replace(reader, frame=reader.frame.iloc[rows[rows >= 0]])
    answers = reader.column(str(options.reader))
    if model.find(options.label) and reader.find(options.label) not in (None, answers.name):
        classes = Classes(options.positive, options.negative, options.ungradable)
        labels = [classes.read(table.column(options.label), Problems("")) for table in (model, reader)]
        if (differs := labels[0] != labels[1]).any():
            differing = listing(map(repr, all_ids[model.frame.index[differs]]))
            raise InputError(f"{model.source} and {reader.source} disagree on '{options.label}' for {differing}.")
    named = [options.label, options.patient or "", options.eye or "", *columns_of(options.groups)]
    taken = {
        name: column.to_numpy()
        for name, column in reader.frame.items()
        if name != answers.name
        and not model.find(name)
        and (column_key(name) in map(column_key, named) or may_name_patients(name) or may_name_eyes(name))
    }
    source = f"{model.source}, with {listing(map(repr, taken))} from {reader.source}," if taken else model.source
    return Table(model.frame.assign(**taken), source, [*model.header, *taken]), answers, int(is_extra.sum())


def _cases_of_model(table: Table, options: CompareOptions, problems: Problems) -> Cases:
    """A model that gives only yes or no needs no threshold."""
    if not (name := table.find(options.score)) or not _is_yes_or_no(column := table.column(name)):
        if options.threshold is None and not options.decision:
            raise InputError(
                "A reader's yes or no can be compared only with the model's yes or no. Pass the model's --threshold, "
                "or its column of decisions with --decision. It must have been chosen on other patients than these."
            )
        return read_cases(table, options.score, options, problems)
    decisions = _read_answers(column, problems)
    as_numbers = np.where(is_unlabelled(column, []), "", np.nan_to_num(decisions).astype(str))
    without_rule = options.model_copy(update={"threshold": None, "decision": None})
    cases = read_cases(replace(table, frame=table.frame.assign(**{name: as_numbers})), name, without_rule, problems)
    return replace(
        cases, scores=[decisions], decisions=[decisions], has_status=cases.has_status or np.isnan(decisions).any()
    )


def _tuned_on(table: Table, options: CompareOptions) -> list[str]:
    if (name := find_split(table, options.split_column)) is None:
        return []
    split = read_split(table.column(name), None, Problems(""))
    if not (parts := sorted({"train", "val"} & set(split))):
        return []
    return [
        f"These include rows of the {' and '.join(parts)} split, on which a model is trained or its threshold chosen. "
        "That flatters the model, so do not claim non-inferiority from them."
    ]


def _in_whole_units(table: Table, joined: Table, answered: pd.Index, options: CompareOptions) -> pd.Index:
    """Those `answered` rows of the model's table whose eye or patient has an answer for every image.

    The rest of another unit could be its healthy eye, or pass for one that needs a retake. `joined` has the rows that
    the reader's table has too, and its columns.
    """
    if options.unit == "image":
        return answered
    taken = joined.frame.drop(columns=table.frame.columns).reindex(table.frame.index, fill_value="")
    patient = patient_column(joined, options.score, options)
    # If only the reader's table names patients, the rows that it lacks belong to none.
    table = joined if patient in taken else replace(joined, frame=table.frame.join(taken))
    units = read_units(table, options.unit, patient, options.eye, fields=options.fields)
    return table.frame.index[units.without(~table.frame.index.isin(answered))]


def with_reader(
    predictions: Predictions, readings: Predictions | None, options: CompareOptions, *, of_run: bool
) -> tuple[Cases, list[str], list[str]]:
    """The cases that both answered, with the reader first. Also notes and cautions.

    Without `readings`, the reader's column is in the model's table. A run's holds its test split alone, so it is no
    surprise if the reader has more rows.
    """
    assert options.reader
    whole = open_table(predictions, "The model's table", options, options.id or "", options.score, options.reader)
    table, notes = rows_of_split(whole, options.score, options)
    of_model, total, source, extra = table, len(table.frame), table.source, 0
    if readings is None:
        answers = table.column(options.reader)
        if answers.name == table.find(options.label):
            raise InputError(f"'{answers.name}' is both --reader and --label. The label must be a separate reference.")
    else:
        problems = Problems(whole.source)
        ids = unique_ids(whole, str(options.id), problems)
        problems.raise_any()
        reader = _open(readings, "The reader's table", [str(options.id), options.reader], options.encoding, whole=True)
        (table, answers, extra), source = _joined(table, reader, ids, options), reader.source
    if not (is_answered := ~is_unlabelled(answers, [])).any():
        raise InputError(f"'{answers.name}' in {source} has no answer for any of the model's rows.")
    problems, answered = Problems(source), table.frame.index[is_answered]
    decisions = _read_answers(answers[is_answered], problems)
    problems.raise_any()
    if (unanswered := total - len(answered)) and 0 not in decisions:
        raise InputError(
            f"'{answers.name}' in {source} never says no, and has no answer for {unanswered:,} of the model's "
            f"{count(total, 'row')}. If the reader marked only the referrals, write no for the others."
        )
    if not len(counted := _in_whole_units(of_model, table, answered, options)):
        raise InputError(
            f"No {options.unit} has an answer in '{answers.name}' for each of its images. If the reader answered once "
            f"for each {options.unit}, repeat that answer in all of its rows."
        )
    table, decisions = table.select(table.frame.index.isin(counted)), decisions[answered.isin(counted)]
    cases = _cases_of_model(table, options, Problems(table.source))
    cautions = _tuned_on(table, options)
    if unanswered:
        others = len(answered) - len(counted)
        too = f", with {count(others, 'more row')} of the same {options.unit}s" * bool(others)
        cautions.append(
            f"The reader gave no answer for {unanswered:,} of the model's {count(total, 'row')}, which are left "
            f"out{too}. If the reader found an image too poor to grade, write ungradable, so that it counts as "
            "referred."
        )
    if extra:
        (notes if of_run else cautions).append(f"The model has no prediction for {extra:,} of the reader's answers.")
    if np.array_equal(decisions[cases.usable], cases.label[cases.usable]):
        cautions.append("The reader agrees with every label. If the labels came from this reader, the test is void.")
    cases = replace(
        cases,
        scores=[decisions, *cases.scores],
        thresholds=[None, *cases.thresholds],
        decisions=[decisions, *cases.decisions],
        has_status=cases.has_status or bool(np.isnan(decisions).any()),
    )
    return in_a_fixed_order(cases), notes, cautions
