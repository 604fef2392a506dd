"""Each group's thresholds meet the aim, in synthetic cohorts whose true sensitivities are known."""

import numpy as np
import pytest
from conftest import slow
from scipy.special import expit, logit, ndtr
from test_decisions import cohort, task_of

from fas_monai.runs.decisions.by_group import GroupChooser
from fas_monai.runs.decisions.choosing import RuleChooser
from fas_monai.runs.group_thresholds import Grouping
from fas_monai.stats.groups import Groups
from fas_monai.tables.manifest import Layout
from fas_monai.tables.units import Units

NAMES = ["a", "b", "c"]
SHIFTS = np.array([-1.5, 0, 1])  # Of each group's logits. A positive case lies 2 higher, and the noise is standard.


def chosen(task, probabilities, targets, group, units=None, attribute=None, **aim):
    """The pooled rule, the rule by group, and its cautions."""
    units = units or Units("image", np.arange(len(group)), np.full(len(group), ""))
    aims = (aim.get(name) for name in ("specificity", "sensitivity", "floor"))
    chooser = RuleChooser(task, targets, units, attribute or Groups(group, NAMES), *aims)
    pooled, _ = chooser.choose(probabilities)
    by_group = GroupChooser(chooser, Grouping(attribute="g", parts={"g": "g"}), Groups(group, NAMES))
    return pooled, *by_group.choose(probabilities, pooled)


def binary(rng, positives=(60, 120, 90), negatives=(100, 100, 100), eyes=1):
    """Probabilities, targets and groups. A patient's eyes correlate at 0.7."""
    sizes = [*positives, *negatives]
    group, label = (np.repeat(values, sizes).repeat(eyes) for values in ([0, 1, 2] * 2, [1.0] * 3 + [0.0] * 3))
    noise = 0.7**0.5 * rng.normal(size=sum(sizes)).repeat(eyes) + 0.3**0.5 * rng.normal(size=len(label))
    return expit(SHIFTS[group] + 2 * label + noise)[:, None], label[:, None], group


def edges(rule):
    """Each group's threshold, in standard deviations above its negative cases."""
    return logit([rule.of_group(name).threshold for name in NAMES]) - SHIFTS


@pytest.mark.parametrize("runs", [60, slow(1000)])
def test_each_group_truly_has_the_target_and_at_one_threshold_does_not(runs):
    rng, task = np.random.default_rng(0), Layout().make_task()
    for aim, true in (("sensitivity", lambda edge: ndtr(2 - edge)), ("specificity", ndtr)):
        rules = [chosen(task, *binary(rng), **{aim: 0.85})[:2] for _ in range(runs)]
        pooled, by_group = (np.mean([true(edges(rule)) for rule in kind], axis=0) for kind in zip(*rules, strict=True))
        assert by_group == pytest.approx([0.85] * 3, abs=0.02) and pooled.min() < 0.7


@pytest.mark.parametrize(("runs", "eyes", "least"), [(50, 2, 0.85), slow(1000, 1, 0.935), slow(1000, 2, 0.935)])
def test_each_group_truly_meets_the_floor_at_a_higher_specificity(runs, eyes, least):
    """The promise is 95%. `least` allows for the simulation's own error."""
    rng, task, rules = np.random.default_rng(0), Layout().make_task(), []
    for _ in range(runs):
        probabilities, targets, group = binary(rng, eyes=eyes)
        units = Units("image", np.arange(len(group)) // eyes, np.full(len(group), ""))
        rules.append(chosen(task, probabilities, targets, group, units, floor=0.85)[:2])
    pooled, by_group = (np.array(list(map(edges, kind))) for kind in zip(*rules, strict=True))
    assert (ndtr(2 - by_group) >= 0.85).mean(axis=0).min() >= least
    assert ndtr(by_group).mean() > ndtr(pooled).mean() + 0.2


@pytest.mark.parametrize(("runs", "least"), [(40, 0.85), slow(1000, 0.935)])
def test_the_floor_still_holds_for_the_groups_of_another_attribute(runs, least):
    """A quarter of each group has lower scores, and would fall short at its group's own threshold."""
    rng, task, met = np.random.default_rng(0), Layout().make_task(), []
    for _ in range(runs):
        probabilities, targets, group = binary(rng, positives=(120, 120, 120))
        is_lower = np.arange(len(group)) % 4 == 0
        probabilities, attribute = expit(logit(probabilities) - is_lower[:, None]), Groups(is_lower * 1, ["x", "y"])
        _, rule, cautions = chosen(task, probabilities, targets, group, attribute=attribute, floor=0.85)
        met.append(ndtr(1 - edges(rule)).mean() >= 0.85)
    assert np.mean(met) >= least and "lower than these groups need" in cautions[0]


@pytest.mark.parametrize(
    ("aim", "enough", "too_few", "why"),
    [
        ({"floor": 0.85}, (19, 1), (18, 99), "18 of the 19 positive patients"),
        ({"floor": 0.85}, (19, 1), (0, 0), "0 of the 19 positive patients"),
        ({"sensitivity": 0.85}, (20, 1), (19, 99), "19 of the 20 positive patients"),
        ({"specificity": 0.9}, (1, 20), (99, 19), "19 of the 20 negative patients"),
        ({"specificity": 0.9}, (1, 20), (0, 99), "no positive patient"),
    ],
)
def test_too_few_patients_take_the_pooled_threshold_however_many_images_they_have(aim, enough, too_few, why):
    sizes = zip(enough, (99, 99), too_few, strict=True)
    probabilities, targets, group = binary(np.random.default_rng(0), *sizes, eyes=2)
    units = Units("image", np.arange(len(group)) // 2, np.full(len(group), ""))
    pooled, rule, cautions = chosen(Layout().make_task(), probabilities, targets, group, units, **aim)
    assert rule.by.too_few == ["c"] and rule.of_group("c") == pooled == rule.pooled
    assert "'c' of g takes the pooled threshold" in cautions[0] and why in cautions[0]


@pytest.mark.parametrize("unit", ["image", "patient"])
@pytest.mark.parametrize("aim", [{"specificity": 0.9}, {"sensitivity": 0.85}, {"floor": 0.85}])
def test_with_grades_and_findings_each_groups_whole_rule_meets_the_aim(unit, aim):
    task, (logits, targets) = task_of(refer=["oedema"]), cohort()
    rows = np.arange(len(logits))
    group, units = rows // 2 % 3, Units(unit, rows // 2, np.where(rows % 2, "left", "right"), "eye")
    probabilities, names = expit(logits + SHIFTS[group, None]), np.take(NAMES, group)
    _, rule, _ = chosen(task, probabilities, targets, group, units, **aim)
    decided, label = rule.decide(probabilities, names), task.labels(targets)
    (target,), counted = aim.values(), "specificity" not in aim
    for code in range(3):
        found, truth = (
            values[group == code].reshape(-1, 1 + (unit == "patient")).max(1) for values in (decided, label)
        )
        # Each finding keeps a sensitivity by itself, so that of the referral is higher.
        assert target <= (found == truth)[truth == counted].mean() < (1 if counted else target + 0.01)
    # An unknown group is referred wherever any group would be.
    unknown = rule.decide(probabilities, np.full(len(rows), "new"))
    assert all((unknown >= rule.of_group(name).decide(probabilities)).all() for name in NAMES)
    with pytest.raises(ValueError, match="needs each image's group"):
        rule.decide(probabilities)


def test_a_grade_is_named_as_often_as_each_group_has_it_unless_it_is_rare_there():
    task, (logits, targets) = task_of(), cohort(images=12000)
    group, logits, targets = np.arange(len(logits)) % 3, logits[:, :4], targets[:, :4]
    logits = logits + SHIFTS[group, None]
    targets[(group == 2) & (np.arange(len(group)) > 300), 3] = 0
    pooled, rule, _ = chosen(task, expit(logits), targets, group, sensitivity=0.85)
    named = np.asarray(rule.columns(logits, np.take(NAMES, group))["predicted_grade"], int)
    assert np.bincount(named[group == 0]).tolist() == np.bincount(targets[group == 0].sum(1).astype(int)).tolist()
    assert rule.of_group("c").cut_points[3] == pooled.cut_points[3] != rule.of_group("a").cut_points[3]
    assert rule.with_threshold(0.3) == pooled.with_threshold(0.3)
