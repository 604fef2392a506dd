import importlib.util
import io
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pydicom
import pytest
from conftest import run_config
from dicom_files import code, in_stack, ophthalmic, save
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.sr.codedict import codes

from fas_monai.cli import main

if importlib.util.find_spec("holoscan") is None:
    pytest.skip("MONAI Deploy is not installed: it needs Linux and the extra deploy.", allow_module_level=True)

import highdicom as hd

REFUSED = {
    "ct": "wrong modality",
    "oct": "wrong modality",
    "external": "front of the eye",
    "cornea_srt": "front of the eye",
    "blank": "blank",
    "lens_cap": "blank",
    "grey": "trained on colour",
    "cut": "cannot be decoded",
    "cut_jpeg": "cut short",
    "cut_header": "",
    "wide": "wide-field",
    "video": "cannot be decoded",
    "notes.txt": "not a DICOM file",
    "clash_a": "same SOP Instance UID",
    "clash_b": "same SOP Instance UID",
    "no_study": "no StudyInstanceUID",
}


def typed(*arguments, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "LD_LIBRARY_PATH"} | variables
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


def results(out):
    return pd.read_csv(out / "results.csv", dtype=str, keep_default_na=False).set_index("file")


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def as_jpeg(pixels, share=1.0, syntax=uid.JPEGBaseline8Bit):
    data, stream = ophthalmic(pixels), io.BytesIO()
    Image.fromarray(pixels).save(stream, "JPEG", quality=95, subsampling=1)
    data.PixelData = encapsulate([stream.getvalue()[: int(share * len(stream.getvalue()))]])
    data.PhotometricInterpretation, data.file_meta.TransferSyntaxUID = "YBR_FULL_422", syntax
    return data


@pytest.fixture(scope="module")
def hospital(exported, pictures, tmp_path_factory):
    """A folder with every kind of file, after one run. Each plain image has its pixels in a PNG too."""
    root = tmp_path_factory.mktemp("hôpital")
    source, pixels = root / "in", [np.load(pictures.parent / name) for name in pd.read_csv(pictures)["image"][::12]]
    series = {"StudyInstanceUID": uid.generate_uid(), "SeriesInstanceUID": uid.generate_uid()}
    wide = uid.WideFieldOphthalmicPhotographyStereographicProjectionImageStorage
    bare = dict.fromkeys(("AccessionNumber", "StudyID", "PatientBirthDate", "ImageLaterality")) | {"PatientSex": "U"}
    plain = {
        "a/b/IM1": (pixels[0], series | {"ImageLaterality": "L"}),
        "a/b/IM2": (pixels[4], series),
        "a/b/IM3": (pixels[8], {"PatientID": "S2"}),
        "=bare": (pixels[3], bare),
        "two_eyes": (pixels[5], {"Laterality": "L"}),
    }
    for name, (own, changes) in plain.items():
        save(ophthalmic(own, **changes), source / name)
        (root / "png" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(own).save(root / "png" / f"{name}.png")
    lossless = pydicom.dcmread(source / "a/b/IM1")
    lossless.compress(uid.RLELossless)
    same = uid.generate_uid()
    others = {
        "rle.dcm": lossless,
        "grey": ophthalmic(pixels[6][..., 0]),
        "jpeg": as_jpeg(pixels[0]),
        "wide": ophthalmic(pixels[7], SOPClassUID=wide),
        "ct": ophthalmic(pixels[0][..., 0], SOPClassUID=uid.CTImageStorage, Modality="CT"),
        "oct": ophthalmic(np.stack(pixels)[..., 0], volume=True),
        "external": ophthalmic(pixels[0], AcquisitionDeviceTypeCodeSequence=code("409903006", "SCT", "Camera")),
        "cornea_srt": ophthalmic(pixels[0], AnatomicRegionSequence=code("T-AA200", "SRT", "Hornhaut")),
        "blank": ophthalmic(np.zeros_like(pixels[0])),
        "lens_cap": ophthalmic(np.random.default_rng(0).integers(0, 6, pixels[0].shape, np.uint8)),
        "cut_jpeg": as_jpeg(pixels[0], 0.7),
        "video": as_jpeg(pixels[0], syntax=uid.MPEG2MPML),
        "clash_a": ophthalmic(pixels[1], SOPInstanceUID=same),
        "clash_b": ophthalmic(pixels[2], SOPInstanceUID=same, PatientID="S3"),
        "no_study": ophthalmic(pixels[0], StudyInstanceUID=None),
    }
    for name, data in others.items():
        save(data, source / name)
    whole = save(ophthalmic(pixels[0]), source / "cut").read_bytes()
    (source / "cut").write_bytes(whole[:-2000])
    (source / "cut_header").write_bytes(whole[:300])
    (source / "notes.txt").write_text("not an image")
    shutil.copy(source / "a/b/IM2", source / "copy")
    before = snapshot(source)
    done = typed("-m", "fas_monai", "deploy", exported, "--input", source, "--out", root / "out", "--device", "cpu")
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert snapshot(source) == before
    return root


def reports(out):
    found = [hd.sr.srread(path) for path in out.glob("*.dcm")]
    groups = [report.content.get_image_measurement_groups()[0] for report in found]
    return {
        group.source_images[0].referenced_sop_instance_uid: (r, group) for r, group in zip(found, groups, strict=True)
    }


def comments(report):
    return " ".join(element.value for element in report.iterall() if element.keyword == "TextValue")


def test_every_file_has_a_row_and_a_refused_one_has_no_score(hospital):
    rows = results(hospital / "out")
    assert len(rows) == len(snapshot(hospital / "in")) and "'=bare" in rows.index
    assert (
        " ".join(rows.columns)
        == "sop_instance_uid eye probability decision status note patient_id study_uid date device model threshold"
    )
    assert set(rows.index[rows["status"] != "ok"]) == set(REFUSED)
    for name, reason in REFUSED.items():
        assert rows.loc[name, ["probability", "decision"]].tolist() == ["", ""]
        assert rows.loc[name, "note"] and reason in rows.loc[name, "note"], name
    assert rows.loc[["a/b/IM1", "a/b/IM2", "'=bare", "two_eyes"], "eye"].tolist() == ["left", "right"] + ["unknown"] * 2
    assert rows.query("status == 'ok' and note != ''").empty


def test_dicom_and_png_give_one_probability(hospital, trained):
    run_config("inference", output_dir=trained, dataset_dir=hospital / "png", predictions=hospital / "png.csv")
    rows, expected = results(hospital / "out"), pd.read_csv(hospital / "png.csv")
    scored = rows.loc[expected["image"].str.removesuffix(".png")]
    assert scored["probability"].astype(float).to_numpy() == pytest.approx(expected["probability"], abs=1e-4)
    assert scored["decision"].astype(int).tolist() == expected["decision"].tolist()
    assert np.diff(np.sort(expected["probability"])).min() > 2e-4  # So no two images could be mistaken.
    assert float(rows.loc["rle.dcm", "probability"]) == pytest.approx(
        float(rows.loc["a/b/IM1", "probability"]), abs=1e-4
    )


def test_each_report_holds_its_own_images_result(hospital):
    rows, found = results(hospital / "out").query("status == 'ok'"), reports(hospital / "out")
    assert set(found) == set(rows["sop_instance_uid"]) and len(list((hospital / "out").glob("*.dcm"))) == len(rows) - 1
    for name, row in rows.iterrows():
        source, (report, group) = pydicom.dcmread(hospital / "in" / name.lstrip("'")), found[row["sop_instance_uid"]]
        assert report.get_evidence()[0][2] == source.SOPInstanceUID
        assert report.SOPClassUID == uid.Comprehensive3DSRStorage
        assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
        assert all(report[key].value == source[key].value for key in ("PatientID", "PatientName", "StudyInstanceUID"))
        (probability,), (threshold,) = (
            group.get_measurements(name) for name in (codes.DCM.Probability, codes.DCM.ThresholdValue)
        )
        assert probability.value == pytest.approx(float(row["probability"]), abs=1e-6)
        assert (probability.value >= threshold.value) == (row["decision"] == "1")
        decision = group.get_qualitative_evaluations(hd.sr.CodedConcept("4855003", "SCT", "DR"))[0].value
        assert decision == (codes.SCT.Present if row["decision"] == "1" else codes.SCT.Absent)
        eye = group.finding_sites[0].laterality
        assert eye is None if row["eye"] == "unknown" else eye == getattr(codes.SCT, row["eye"].title())
        assert "Rétine 1.2.3+" in comments(report)
        assert "label 'label' is 1" in comments(report)


def assert_valid(out, kind="Comprehensive3DSR"):
    if not (shutil.which("dciodvfy") and shutil.which("dsrdump")):
        pytest.skip("dicom3tools and dcmtk are not on the PATH.")
    paths = list(out.glob("*.dcm"))
    assert paths
    for path in paths:
        said = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace").stderr
        assert kind in said and "Error" not in said, said
        done = subprocess.run(
            ["dsrdump" if kind.endswith("SR") else "dcmdump", path], capture_output=True, errors="replace"
        )
        assert done.returncode == 0 and "E: " not in done.stderr, done.stderr


def test_independent_validators_find_no_error(hospital):
    assert_valid(hospital / "out")


@pytest.mark.slow
def test_the_containers_entry_point_repeats_no_report(hospital, exported, tmp_path):
    out = shutil.copytree(hospital / "out", tmp_path / "out")
    lost, *kept = sorted(out.glob("*.dcm"))
    lost.unlink()
    before = snapshot(out)
    places = {
        "MODEL": shutil.copytree(exported, tmp_path / "models" / "m").parent,
        "INPUT": hospital / "in",
        "OUTPUT": out,
    }
    done = typed(tmp_path / "models/m/app", **{f"HOLOSCAN_{name}_PATH": str(path) for name, path in places.items()})
    assert done.returncode == 0, done.stderr
    assert sorted(out.glob("*.dcm")) == [lost, *kept] and all(snapshot(out)[path] == before[path] for path in kept)
    assert results(out).equals(results(hospital / "out"))


def test_the_packager_reads_the_apps_files(exported):
    from holoscan_cli.packager.config_reader import ApplicationConfiguration

    config = ApplicationConfiguration()
    config.read(exported / "app" / "app.yaml")
    assert config.title() == "Rétine"
    requirements = (exported / "app" / "requirements.txt").read_text().split()
    assert {"monai-deploy-app-sdk==4.0.0", "timm>=1", "highdicom>=0.28"} <= set(requirements)
    assert not [name for name in requirements if name.startswith("fas")]  # PyPI has no such package of ours.


def test_real_slo_files_are_scored_by_a_model_of_grey_images(quick, pictures, real_data, tmp_path):
    from fas_monai.deploy import ExportedModel, ScreeningApplication

    for name in pd.read_csv(pictures)["image"]:
        np.save(tmp_path / name, np.load(pictures.parent / name)[..., 1])
    run_config("train", output_dir=tmp_path / "run", dataset_dir=tmp_path, **quick | {"epochs": 1, "report": False})
    main(["export", str(tmp_path / "run"), "--out", str(tmp_path / "model")])
    model = ExportedModel(tmp_path / "model", threshold=0)
    model.predictor.outliers = None  # This is about real files' headers, and a model of phantoms refuses real images.
    ScreeningApplication(model, real_data / "dicom", tmp_path).run()
    rows = results(tmp_path).loc[["IM000001", "slo_jpeg_lossless.dcm"]]
    assert rows[["eye", "decision", "status"]].to_numpy().tolist() == [["right", "1", "ok"]] * 2
    assert_valid(tmp_path)


def test_an_oct_model_of_phantoms_says_so_in_every_result(exported_oct, tmp_path):
    from fas_monai.deploy import ExportedModel, ScreeningApplication

    run, bundle, out = exported_oct.with_name("run"), exported_oct, tmp_path / "out"
    expected = pd.read_csv(run / "predictions.csv").head(3)
    for name in expected["image"]:
        save(ophthalmic(np.load(run / "phantoms" / name), volume=True), tmp_path / "in" / f"{name}.dcm")
    whole, series = np.load(run / "phantoms" / name), {"SeriesInstanceUID": "1.2.3", "StudyInstanceUID": "1.2.4"}
    for start in (0, 16):
        part = in_stack(ophthalmic(whole[start : start + 16], volume=True, **series), range(start + 1, start + 17))
        save(part, tmp_path / "in" / f"z{16 - start}")
    ScreeningApplication(ExportedModel(bundle), tmp_path / "in", out).run()
    rows, expected = results(out), expected.iloc[[0, 1, 2, 2, 2]]
    assert len(reports(out)) == 4 and len(reports(out)[rows["sop_instance_uid"].iloc[3]][0].get_evidence()) == 2
    for name in ("predictions.csv", "val_predictions.csv", "history.csv", "split.csv"):
        assert pd.read_csv(run / name)["note"].str.contains("SYNTHETIC").all()
    run_config(
        "inference", "oct_resnet_fas", output_dir=run, dataset_dir=tmp_path / "in", predictions=tmp_path / "p.csv"
    )
    inferred = pd.read_csv(tmp_path / "p.csv")
    assert inferred["probability"].to_numpy() == pytest.approx(expected["probability"][:4], abs=1e-4)
    assert inferred["note"].str.contains("SYNTHETIC").all()
    assert rows["probability"].astype(float).to_numpy() == pytest.approx(expected["probability"], abs=1e-4)
    assert rows["note"].str.contains("SYNTHETIC").all() and "SYNTHETIC" in (bundle / "docs" / "README.md").read_text()
    for report, group in reports(out).values():
        finding = group.get_qualitative_evaluations()[0].name
        assert "SYNTHETIC" in comments(report)
        assert (finding.meaning, finding.scheme_designator) == ("synthetic lesions", "99FASMONAI")
    assert_valid(out)


def test_folders_and_models_that_do_not_fit_are_refused(hospital, exported, trained, tmp_path):
    from fas_monai import InputError
    from fas_monai.deploy import ExportedModel, ScreeningApplication

    model, changed = ExportedModel(exported, threshold=0.123), shutil.copytree(exported, tmp_path / "changed")
    (changed / "models" / "model.pt").write_bytes(b"other")
    for call, message in (
        (lambda: ExportedModel(trained), "fas-monai export"),
        (lambda: ExportedModel(changed), "not the file that was exported"),
        (lambda: ScreeningApplication(model, hospital / "in", hospital / "in" / "out"), "inside --input"),
        (lambda: ScreeningApplication(model, tmp_path / "absent", tmp_path / "out").run(), "no folder"),
        (lambda: ExportedModel(exported, device="cuda:99"), "this machine has cpu"),
    ):
        with pytest.raises(InputError, match=message):
            call()


def test_results_only_grow_and_a_users_column_is_kept_aside(hospital, exported, tmp_path):
    from fas_monai.deploy import ExportedModel, ScreeningApplication

    out = shutil.copytree(hospital / "out", tmp_path / "out")
    (before := results(out)).assign(seen_by="Dr X").to_csv(out / "results.csv")
    edited = (out / "results.csv").read_bytes()
    (tmp_path / "in").mkdir()
    shutil.copy(hospital / "in" / "a/b/IM3", tmp_path / "in" / "new")
    shutil.copy(hospital / "in" / "a/b/IM1", tmp_path / "in" / "copy")  # Another image under a name of before.
    for _ in range(2):
        ScreeningApplication(ExportedModel(exported), tmp_path / "in", out).run()
        assert results(out)[: len(before)].equals(before) and results(out).index[len(before) :].tolist() == [
            "copy",
            "new",
        ]
    assert [path.read_bytes() for path in out.glob("*edited*")] == [edited]


@pytest.mark.slow
def test_a_killed_command_takes_its_application_along(hospital, exported, tmp_path):
    words = ["-m", "fas_monai", "deploy", exported, "--input", hospital / "in", "--out", tmp_path / "out"]
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE) as command:
        while not Path(f"/proc/{command.pid}/task/{command.pid}/children").read_text():
            time.sleep(0.05)
        time.sleep(0.5)
        command.kill()
        command.stdout.read()  # The application holds this pipe open for as long as it lives.
    assert not (tmp_path / "out" / "results.csv").exists()
