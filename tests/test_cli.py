"""The command line, and what it takes to add a flag or a metric to the audit."""

import inspect
import re
import shlex
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from conftest import ROOT
from sklearn.metrics import f1_score

from fas_monai import audit_predictions, cli, compare_predictions
from fas_monai.audit.options import AuditOptions
from fas_monai.core.arguments import parse
from fas_monai.stats.metrics import METRICS

NEEDED = {"file": "p.csv", "out": "o", "score": "s", "label": "l", "groups": "g"}


def parsed(line):
    return parse(
        "audit", cli.load_command("audit"), shlex.split(f"p.csv --out o --score s --label l --groups g {line}")
    )


@pytest.mark.parametrize("value", ["007", "1e3", "a#b", "a,b", "[1]", "None", "-1,-9", "-1e-3", "-", "a=b", "5%", ""])
def test_a_value_stays_as_it_was_typed(value):
    for line in ("--split_column {}", "--split-column {}", "--split-column={}"):
        assert parsed(line.format(shlex.quote(value))) == NEEDED | {"split_column": value}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", False),
        ("--worse_eye", True),
        ("--worse-eye --seed 1", True),
        ("--worse_eye true", True),
        ("--worse_eye False", False),
        ("--worse-eye=false", False),
    ],
)
def test_a_switch_works_with_or_without_a_value(line, expected):
    flags = {name: value for name, value in parsed(line).items() if name not in ("file", "out")}
    assert AuditOptions(**flags).unit == ("patient" if expected else "image")


def test_a_flag_without_its_value_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        parsed("--title --seed 1")
    assert "--title: expected one argument" in capsys.readouterr().err


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_help_explains_every_argument(name, command, capsys):
    for words in ([], [name, "--help"]):
        with pytest.raises(SystemExit, match="0"):
            command(*words)
    shown, function = "".join(capsys.readouterr().out.split()), cli.load_command(name)
    explained = dict(re.findall(r"^    (\w+): (.+)", inspect.getdoc(function), re.MULTILINE))
    assert list(explained) == list(inspect.signature(function).parameters)
    assert [text for text in explained.values() if "".join(text.split()) not in shown] == []
    assert name + "".join(function.__doc__.splitlines()[0].split()) in shown


def test_the_functions_have_real_signatures(predictions):
    assert str(inspect.signature(audit_predictions)).count("*, score=None, label=None, groups=[]") == 1
    assert inspect.signature(compare_predictions).parameters["score"].default is None
    with pytest.raises(TypeError, match="patinet"):
        audit_predictions(predictions, score="score", label="label", groups="sex", patinet="patient")


def test_the_guide_names_every_metric_and_only_flags_that_exist():
    page = (ROOT / "docs" / "audit.md").read_text(encoding="utf-8")
    assert [name for name in METRICS if f"`{name}`" not in page] == []
    of_training = {"attribute"}
    assert set(re.findall(r"--([a-z_]+)", page)) - set(AuditOptions.model_fields) == {"out", "help"} | of_training


def test_a_new_metric_and_a_new_flag_are_each_one_edit(predictions, tmp_path):
    shutil.copytree(ROOT / "fas_monai", tmp_path / "fas_monai", ignore=shutil.ignore_patterns("__pycache__"))
    metric = 'AuditMetric("f1", "F1 score", lambda c: ratio(2 * c.hits, c.positives + c.referred), has_gap=True),'
    flag = 'site: Annotated[str, About("Where the images were taken.")] = "here"\n    '
    for file, before, added in (
        ("stats/metrics.py", 'AuditMetric("accuracy"', metric),
        ("audit/options.py", "cross: ", flag),
    ):
        path = tmp_path / "fas_monai" / file
        path.write_text(path.read_text(encoding="utf-8").replace(before, added + before), encoding="utf-8")
    predictions.to_csv(tmp_path / "p.csv")
    line = "audit p.csv --score score --label label --groups race --threshold 0.4 --replicates 50 --site x --out out"
    script = f"""
import fas_monai.cli
fas_monai.cli.main({line.split()})
print(fas_monai.audit_predictions.__doc__)"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "site: Where the images were taken." in done.stdout
    table = pd.read_csv(tmp_path / "out" / "metrics.csv").query("group == 'b'").set_index("metric")
    overall, own = (f1_score(rows.label, rows.score >= 0.4) for rows in (predictions, predictions.query("race == 'b'")))
    assert table.value[["f1", "f1_gap"]].tolist() == pytest.approx([own, own - overall])
    assert table.ci_low["f1"] < own < table.ci_high["f1"]
    assert "<th>F1 score</th><th>F1 score gap</th>" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("switch", [["--dry_run"], ["--dry-run", "Yes"], ["--dry_run=true"]])
def test_a_switch_before_the_file_leaves_the_file(switch, command, tmp_path, capsys):
    (tmp_path / "s.yaml").write_text("methods: [plain]\nattributes: [group]\n")
    command("study", *switch, tmp_path / "s.yaml", "--out", tmp_path / "out")
    assert "still to do" in capsys.readouterr().out and not list(tmp_path.rglob("run.json"))


def test_help_needs_no_torch():
    script = """
import sys
from fas_monai import cli
for name in cli.COMMANDS.keys() - {"adapt"}:
    cli.load_command(name)
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
