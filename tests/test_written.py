"""The record of the files that we wrote, and what stands in for it where an earlier release wrote them."""

import json
from pathlib import Path

import pytest

from fas_monai import InputError
from fas_monai.core.written import WrittenFiles
from fas_monai.runs.folder import RunFolder
from fas_monai.runs.record import RunRecord

INFERENCE = "image,probability,decision,status\n"


def write(written, name, text):
    with written.replacing([name]) as scratch:
        scratch[name].write_text(text)


def test_an_edited_file_is_the_users_though_its_header_is_ours(tmp_path):
    written = WrittenFiles.of_file(path := tmp_path / "p.csv", "inference")
    for text in (INFERENCE, f"{INFERENCE}a.png,0.5,1,ok\n"):
        write(written, "p.csv", text)
    path.write_text(edited := f"{INFERENCE}a.png,0.5,0,ok\n")
    with pytest.raises(InputError, match="did not write"):
        write(written, "p.csv", INFERENCE)
    assert path.read_text() == edited
    assert str(tmp_path) not in written.record.read_text() and "a.png" not in written.record.read_text()


def test_one_command_does_not_replace_anothers_file(tmp_path):
    write(WrittenFiles.of_file(tmp_path / "p.csv", "inference"), "p.csv", INFERENCE)
    assert WrittenFiles.of_file(tmp_path / "p.csv", "manifest").foreign(["p.csv"]) == ["p.csv"]


@pytest.mark.parametrize("renames", range(4))
def test_a_crash_at_any_step_locks_nobody_out(renames, tmp_path, monkeypatch):
    def write_both(text):
        with written.replacing(["a", "b"], ["a"]) as scratch:
            for path in scratch.values():
                path.write_text(text)

    def rename(source, target, left=iter(range(renames)), real=Path.replace):  # noqa: B008
        if next(left, None) is None:
            raise KeyboardInterrupt
        return real(source, target)

    written = WrittenFiles(tmp_path, "report")
    write_both("old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", rename)
        write_both("new")
        raise KeyboardInterrupt
    write_both("third")
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text() == "third"


@pytest.mark.parametrize(
    ("writer", "name", "header"),
    [
        ("inference", "p.csv", INFERENCE),
        ("manifest", "m.csv", "image,label,patient,sex,age,eye,eye_label\n"),
        ("manifest", "m.csv", "image,label,patient,split,race,gender,ethnicity,language,maritalstatus,grade,age\n"),
        ("report", "metrics.csv", "view,attribute,group,metric,value,se,ci_low,ci_high,p,n,positives,note\n"),
        ("report", "results.csv", "backbone,attribute,fraction,method,split,group,metric,mean,sd,seeds,settings\n"),
    ],
)
def test_a_table_of_an_earlier_release_is_known_by_its_header(writer, name, header, tmp_path):
    written = WrittenFiles(tmp_path, writer)
    (tmp_path / name).write_text(header.replace("\n", ",comment\n"))
    assert written.foreign([name]) == [name]
    (tmp_path / name).write_text(header)
    write(written, name, "new")
    assert (tmp_path / name).read_text() == "new"


def test_a_runs_files_are_its_own_until_it_has_finished(tmp_path):
    folder, record = RunFolder(tmp_path), RunRecord(settings={}, preprocessing=None)
    folder.begin(record)
    for path in (folder.predictions, folder.history):
        path.write_text("the run's")
    folder.check_free(phantoms=False)
    folder.finish(record)
    folder.predictions.write_text("with my notes")
    with pytest.raises(InputError, match=r"predictions\.csv is in the way"):
        folder.check_free(phantoms=False)
    folder.clear()
    assert folder.predictions.read_text() == "with my notes" and not folder.history.exists()


def test_a_run_of_an_earlier_release_is_cleared_by_its_settings(tmp_path):
    folder = RunFolder(tmp_path)
    folder.record.write_text(json.dumps({"format_version": 4, "settings": {}, "preprocessing": None}))
    for path in (folder.predictions, folder.features):
        path.write_text("x")
    folder.clear()
    assert list(tmp_path.iterdir()) == [folder.features]
