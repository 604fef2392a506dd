"""Synthetic photographs, good and bad, through training, evaluation, inference and deployment."""

import json
import shutil

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
from conftest import run_config
from dicom_files import ophthalmic, save
from retinas import retina, volume
from sklearn.metrics import recall_score, roc_auc_score

from benchmarks.spoiled_images import FAULTS, SURROUNDS
from fas_monai import InputError
from fas_monai.cli import main
from fas_monai.images.admission import Admission, Verdict

ODD = {
    "framed": (lambda pixels: SURROUNDS["grey page"](pixels), "ok"),
    "blurred": (FAULTS["blurred"], "ungradable"),
    "dark": (FAULTS["nearly black"], "ungradable"),
    "blank": (lambda pixels: np.random.default_rng(pixels.sum()).integers(0, 6, pixels.shape, np.uint8), "refused"),
}


def table(path, key="image"):
    return pd.read_csv(path).set_index(key)


@pytest.fixture(scope="module")
def clinic(tiny, tmp_path_factory):
    """A run on grades. Each split has the odd images, and the test split a damaged file and a copy from training."""
    root, rows = tmp_path_factory.mktemp("clinic"), []
    for split in ("train", "val", "test"):
        for place, kind in enumerate([*range(12), *ODD]):
            pixels, name = retina(len(rows), side=160, lesions=place % 4 > 1), f"{split}_{kind}.dcm"
            save(ophthalmic(ODD[kind][0](pixels) if kind in ODD else pixels), root / "in" / name)
            rows.append((f"in/{name}", place % 4, len(rows), split, "FM"[place // 4 % 2]))
    (root / "in" / "test_cut.dcm").write_bytes((root / "in" / "test_0.dcm").read_bytes()[:300])
    shutil.copy(root / "in" / "train_2.dcm", root / "copy.dcm")
    rows += [("in/test_cut.dcm", 0, 98, "test", "F"), ("copy.dcm", 2, 99, "test", "F")]
    pd.DataFrame(rows, columns=["image", "grade", "patient", "split", "sex"]).to_csv(root / "m.csv", index=False)
    flags = {
        "manifest": root / "m.csv",
        "label_column": "grade",
        "positive": (2, 3),
        "attribute": "sex",
        "finding": None,
    }
    run_config("train", output_dir=root / "run", **tiny | flags | {"report": True, "batch_size": 4})
    return root


def test_a_file_has_one_status_and_probability_on_all_four_paths(clinic):
    from test_deploy import assert_valid, comments, hd, reports  # It skips without MONAI Deploy.

    from fas_monai import deploy

    run_config("evaluate", output_dir=clinic / "run", eval_dir=clinic / "site", replicates=50)
    run_config("inference", output_dir=clinic / "run", dataset_dir=clinic, predictions=clinic / "scores.csv")
    main(["export", str(clinic / "run"), "--out", str(clinic / "model"), "--finding", "diabetic retinopathy,4855003"])
    deploy.ScreeningApplication(deploy.ExportedModel(clinic / "model"), clinic / "in", clinic / "out").run()
    own = table(clinic / "run" / "predictions.csv").drop("copy.dcm")
    expected = ["ok"] * 12 + [status for _, status in ODD.values()] + ["refused"]
    deployed = table(clinic / "out" / "results.csv", "file").rename(lambda name: f"in/{name}")
    for rows in (own, table(clinic / "site" / "predictions.csv"), table(clinic / "scores.csv"), deployed):
        rows = rows.loc[own.index]
        assert rows["status"].str.partition(":")[0].tolist() == expected
        assert rows["probability"].notna().tolist() == [status == "ok" for status in expected]
        np.testing.assert_allclose(rows["probability"], own["probability"], atol=1e-4)
        assert "decision" not in rows or rows["decision"].notna().equals(rows["probability"].notna())
    found, sct = reports(clinic / "out"), hd.sr.CodedConcept
    assert set(found) == set(deployed.query("status != 'refused'")["sop_instance_uid"])
    for row in deployed.query("status != 'refused'").itertuples():
        report, group = found[row.sop_instance_uid]
        answer = group.get_qualitative_evaluations()[0]
        # Grade 1 is negative here, so no report may say that the disease itself is absent.
        assert answer.name.meaning == "diabetic retinopathy of grade 2 or 3" and answer.name.value != "4855003"
        assert "label 'grade' is 2 or 3" in comments(report)
        if row.status == "ungradable":
            assert answer.value == sct("82334004", "SCT", "Indeterminate") and not group.get_measurements()
            assert "Absent" not in str(report)
    assert_valid(clinic / "out")


def test_the_report_counts_ungradable_images_as_referred(clinic):
    record, rows = json.loads((clinic / "run" / "run.json").read_text()), table(clinic / "run" / "predictions.csv")
    assert (
        record["statuses"]["train"] == {"ok": 13, "ungradable": 2, "refused": 1} and record["train_images"]["all"] == 15
    )
    assert record["label"] == {"column": "grade", "positive": ["2", "3"], "negative": ["0", "1"]}
    assert rows.loc["copy.dcm", "status"] == "refused: the model was trained or tuned on this image"
    rows = rows.drop("copy.dcm").assign(label=lambda rows: rows["grade"] > 1)
    metrics, graded = pd.read_csv(clinic / "run" / "metrics.csv"), rows.dropna(subset="probability")
    overall = metrics[metrics["attribute"].isna()].set_index("metric")["value"]
    referred = ~(rows["probability"] < record["threshold"])
    assert overall["auc"] == pytest.approx(roc_auc_score(graded["label"], graded["probability"]))
    assert overall["sensitivity"] == pytest.approx(recall_score(rows["label"], referred))
    assert overall["specificity"] == pytest.approx(recall_score(~rows["label"], ~referred))
    shares = metrics.query("metric == 'gradable_share' and attribute == 'sex'").set_index("group")["value"]
    assert shares.to_dict() == pytest.approx({"F": 8 / 9, "M": 5 / 8})
    assert "trained or tuned on, which are left out: 1" in (clinic / "run" / "report.html").read_text()


def test_export_asks_what_the_label_means(clinic, tmp_path):
    with pytest.raises(SystemExit, match=r"Say what grade 2 or 3 means.*--finding"):
        main(["export", str(clinic / "run"), "--out", str(tmp_path / "model")])
    assert not list(tmp_path.iterdir()) and "retinopathy" not in (clinic / "run" / "report.html").read_text()
    main(["export", str(clinic / "run"), "--out", str(tmp_path / "model"), "--finding", "cataract,193570009"])
    card = (tmp_path / "model" / "docs" / "README.md").read_text()
    assert "cataract, coded SCT 193570009" in card and "label 'grade' is 2 or 3" in card and "retinopathy" not in card
    assert "On 17 test images" in card and "were refused: 2." in card


def test_our_own_split_keeps_copies_together(tiny, pictures, tmp_path):
    rows = pd.read_csv(pictures, dtype=str).drop(columns="split")
    for name in rows["image"][::4]:
        shutil.copy(pictures.parent / name, tmp_path / name)
    copies = rows[::4].assign(
        image=lambda own: f"{tmp_path}/" + own["image"], patient=lambda own: "again" + own["patient"]
    )
    pd.concat([rows, copies]).to_csv(tmp_path / "m.csv", index=False)
    run_config(
        "train", output_dir=tmp_path / "run", **tiny | {"manifest": tmp_path / "m.csv", "dataset_dir": pictures.parent}
    )
    split = pd.read_csv(tmp_path / "run" / "split.csv")
    assert split.groupby(split["image"].str[-8:])["split"].nunique().max() == 1


def test_a_users_own_files_are_never_replaced(tiny, trained, pictures, tmp_path):
    mine = tmp_path / "predictions.csv"
    mine.write_text("image,label,probability\na.png,1,0.5\n")
    for name, flags in (
        ("train", tiny | {"output_dir": tmp_path, "overwrite": True}),
        ("evaluate", {"output_dir": trained, "eval_dir": tmp_path}),
        ("inference", {"output_dir": trained, "manifest": pictures, "predictions": mine}),
        ("inference", {"output_dir": trained, "dataset_dir": pictures.parent, "predictions": pictures}),
    ):
        with pytest.raises(InputError, match=r"no run wrote|did not write"):
            run_config(name, **flags)
    assert mine.read_text() == "image,label,probability\na.png,1,0.5\n"
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "tensorboard" / "notes.txt").write_text("mine")
    run_config("train", output_dir=run, overwrite=True, **tiny)
    (run / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"report\.html is in the way"):
        run_config("train", output_dir=run, overwrite=True, **tiny)
    assert (run / "tensorboard" / "notes.txt").read_text() == "mine"


def test_a_stored_model_keeps_the_orientation_of_its_nifti_files(tiny, tmp_path, monkeypatch):
    rows = [(f"{i}.nii", i % 2, i, ("train", "val", "test")[i // 4]) for i in range(12)]
    for name, _, seed, _ in rows:
        scan, affine = volume(seed, (32, 32, 40)), np.diag([-1.0, 1, 1, 1])
        nibabel.Nifti1Image(scan[:, ::-1].T, affine).to_filename(tmp_path / name)
        save(ophthalmic(scan, volume=True), tmp_path / "dicom" / name.replace("nii", "dcm"))
    pd.DataFrame(rows, columns=["image", "label", "patient", "split"]).to_csv(tmp_path / "m.csv", index=False)
    flags = tiny | {"manifest": tmp_path / "m.csv", "attribute": None, "method": "plain", "batch_size": 2}
    with monkeypatch.context() as patch:
        patch.setattr("fas_monai.images.nifti._reversed", lambda _: [False] * 3)
        run_config("train", "oct_resnet_fas", output_dir=tmp_path / "run", **flags)
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    del record["orientation"]
    (tmp_path / "run" / "run.json").write_text(json.dumps(record | {"format_version": 3}))
    main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "model")])
    expected = table(tmp_path / "run" / "predictions.csv")["probability"]
    for model in ("run", "model"):
        flags = {"output_dir": tmp_path / model, "dataset_dir": tmp_path, "predictions": tmp_path / "p.csv"}
        run_config("inference", "oct_resnet_fas", **flags)
        found = table(tmp_path / "p.csv")["probability"]
        for names in (expected.index, "dicom/" + expected.index.str.replace("nii", "dcm")):
            np.testing.assert_allclose(found[names], expected, atol=1e-5)


@pytest.mark.parametrize(("images", "summary"), [("DR/Dataset", "DR/ReadMe"), ("DR", ".")])
@pytest.mark.parametrize("given", [".", "DR"])
def test_fairvision_has_its_ages_in_both_layouts(images, summary, given, tmp_path):
    for folder in (f"{images}/Test", summary):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    np.savez(tmp_path / images / "Test" / "data_07001.npz", slo_fundus=np.ones((20, 20)), dr_subtype="pdr")
    (tmp_path / summary / "data_summary_dr.csv").write_text("filename,age,use\ndata_07001.npz,62.93,test\n")
    main(["manifest", "fairvision", str(tmp_path / given), "--out", str(tmp_path / "m.csv")])
    assert pd.read_csv(tmp_path / "m.csv")[["split", "age"]].to_numpy().tolist() == [["test", 62.93]]


def test_a_changed_result_supersedes_its_earlier_report(clinic, tmp_path, monkeypatch):
    from test_deploy import assert_valid, reports

    from fas_monai import deploy

    main(["export", str(clinic / "run"), "--out", str(tmp_path / "model"), "--finding", "cataract"])
    (source := tmp_path / "in").mkdir()
    for number, kind in enumerate(("0", "blurred", "blank")):
        shutil.copy(clinic / "in" / f"test_{kind}.dcm", source / str(number))
    model, out = deploy.ExportedModel(tmp_path / "model"), tmp_path / "out"
    with monkeypatch.context() as patch:  # As before images were admitted.
        patch.setattr(Admission, "judge", lambda *_: Verdict())
        patch.setattr(model.predictor, "outliers", None)
        deploy.ScreeningApplication(model, source, out).run()
    before = reports(out)
    for _ in range(2):
        deploy.ScreeningApplication(model, source, out).run()
    (withdrawal,) = (path for path in out.glob("*.dcm") if b"WITHDRAWN" in path.read_bytes())
    withdrawn = str(pydicom.dcmread(withdrawal.rename(tmp_path / "withdrawal")).PredecessorDocumentsSequence[0])
    rows, after = pd.read_csv(out / "results.csv"), reports(out)
    assert rows["status"].tolist() == ["ok"] * 3 + ["ungradable", "refused"]
    good, blurred, blank = rows["sop_instance_uid"][:3]
    superseded = {path.stem for path in (out / "superseded").iterdir()}
    assert set(after) == {good, blurred}
    assert {image for image, (report, _) in before.items() if report.SOPInstanceUID in superseded} == {blurred, blank}
    assert before[blank][0].SOPInstanceUID in withdrawn
    assert after[good][0].SOPInstanceUID == before[good][0].SOPInstanceUID
    assert before[blurred][0].SOPInstanceUID in str(after[blurred][0].PredecessorDocumentsSequence[0])
    assert_valid(out)
