"""A model of single B-scans on whole volumes. The reference is always its result for each B-scan alone."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
import torch
from conftest import omits, run_config
from dicom_files import in_stack, ophthalmic, save
from PIL import Image
from scipy.special import expit, logit

from fas_monai import InputError
from fas_monai.cli import main
from fas_monai.images.admission import Verdict
from fas_monai.images.kinds import kind_named
from fas_monai.images.phantoms import write_phantoms
from fas_monai.images.stack_discovery import find_scans, group_b_scans
from fas_monai.runs import TrainedModel
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.decisions.stacks import decided, stack_columns
from fas_monai.runs.predictor import Result
from fas_monai.runs.stacks import Stack, StackedScan
from fas_monai.runs.threshold_basis import ThresholdBasis
from fas_monai.tables.tasks.findings import Findings

BSCAN = kind_named("bscan")
BLINK = np.zeros((96, 128), np.uint8)


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stacks")
    rows = pd.read_csv(write_phantoms(folder, BSCAN)).groupby(["split", "group", "label"]).head(8)
    rows.to_csv(folder / "few.csv", index=False)
    flags = {"manifest": folder / "few.csv", "image_size": "32,64", "backbone": "resnet10t", "batch_size": 4}
    run_config("train", "oct_resnet_fas", output_dir=folder / "run", **tiny | flags)
    return folder / "run"


class Scans:
    """Synthetic B-scans that the model has not seen, from its lowest probability up, and a threshold between them."""

    def __init__(self, run):
        used = set(pd.read_csv(run.parent / "few.csv")["image"])
        paths = [path for path in sorted(run.parent.glob("*.npy")) if path.name not in used][:80]
        results = zip(paths, TrainedModel(run).predict(paths), strict=True)
        scored = sorted((expit(result.logits[0]), path) for path, result in results if result.logits is not None)
        self.probabilities, self.pixels = [pair[0] for pair in scored], [np.load(pair[1]) for pair in scored]
        self.threshold = float(self.probabilities[40] + self.probabilities[-12]) / 2

    def volume(self, count=12, high=(), blinks=(), start=0):
        """The B-scans at the numbers in `high` are positive, and the first of those is the highest."""
        volume = np.array([self.pixels[(start + index) % 40] for index in range(count)])
        for rank, number in enumerate(high, 1):
            volume[number - 1] = self.pixels[-rank]
        volume[[number - 1 for number in blinks]] = BLINK
        return volume


@pytest.fixture(scope="module")
def scans(run):
    return Scans(run)


def as_folder(volume, folder, name="{}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, scan in enumerate(volume, 1):
        Image.fromarray(scan).save(folder / name.format(number))
    return folder


def as_series(volume, folder, series="1.3.1", **changes):
    """The files' names run against the Instance Numbers."""
    shared = {"StudyInstanceUID": "1.2.1", "SeriesInstanceUID": series} | changes
    instances = (
        ophthalmic(scan, True, **{"InstanceNumber": number, "SOPInstanceUID": f"{series}.{number}"} | shared)
        for number, scan in enumerate(volume, 1)
    )
    return [save(data, folder / f"{series}-{900 - index}.dcm") for index, data in enumerate(instances)]


def as_frames(volume, path, **changes):
    """The frames are stored from the last B-scan to the first."""
    data = ophthalmic(volume[::-1].copy(), True, **{"StudyInstanceUID": "1.2.1"} | changes)
    return save(in_stack(data, range(len(volume), 0, -1)), path)


def infer(run, folder, names=None, **flags):
    source = {"dataset_dir": folder}
    if names:
        pd.DataFrame({"image": names}).to_csv(folder / "list.csv", index=False)
        source = {"manifest": folder / "list.csv"}
    out = folder.with_name(f"{folder.name}.csv")
    run_config("inference", "oct_resnet_fas", output_dir=run, predictions=out, **source, **flags)
    return pd.read_csv(out, dtype=str, keep_default_na=False).set_index("image")


def test_every_form_of_a_volume_has_the_probability_of_its_highest_b_scan(run, scans, tmp_path, capfd):
    volume, root = scans.volume(high=[10, 3, 4], blinks=[1]), tmp_path / "in"
    as_folder(volume, root / "folder")
    first, *others = map(Image.fromarray, volume)
    first.save(root / "pages.tif", save_all=True, append_images=others)
    np.save(root / "array.npy", volume)
    nibabel.save(nibabel.Nifti1Image(volume.T, np.eye(4)), root / "image.nii.gz")
    as_frames(volume, root / "frames.dcm")
    as_series(volume, root / "series")
    np.save(root / "single.npy", volume[9])
    names = ["folder", "pages.tif", "array.npy", "image.nii.gz", "frames.dcm", "series", "single.npy"]
    rows = infer(run, root, names, threshold=scans.threshold, batch_size=5)
    assert rows["probability"].astype(float).tolist() == pytest.approx([scans.probabilities[-1]] * 7, abs=1e-5)
    columns = ["decision", "b_scan_count", "deciding_b_scan", "positive_b_scans", "withheld_b_scans"]
    assert rows[columns].to_numpy().tolist() == [["1", "12", "10", "3 to 4; 10", "1"]] * 6 + [["1", "", "", "", ""]]
    assert rows["deciding_file"].tolist() == ["10.png", "", "", "", "", "1.3.1-891.dcm", ""]
    assert rows["deciding_frame"].tolist() == ["", "", "", "", "3", "", ""]
    assert set(rows["threshold_chosen_on"]) == {"single B-scans"} and "Such volumes: 6." in "".join(capfd.readouterr())


def test_a_line_in_colour_leaves_the_pages_of_a_tiff_as_it_does_a_single_b_scan(run, scans, tmp_path):
    volume = np.stack([scans.volume(2)] * 3, axis=-1)
    volume[:, 40] = 255, 0, 0
    first, second = map(Image.fromarray, volume)
    first.save(tmp_path / "pages.tif", save_all=True, append_images=[second])
    read = TrainedModel(run).predictor().read
    alone = [read(as_folder(volume, tmp_path) / f"{number}.png").image for number in (1, 2)]
    assert torch.equal(read(tmp_path / "pages.tif").image, torch.stack(alone))


def test_a_volume_of_which_too_little_was_seen_can_refer_and_is_not_cleared(run, scans, tmp_path):
    cases = {
        "edges": (scans.volume(blinks=[1, 2, 12]), "0", "ok"),
        "third": (scans.volume(blinks=[1, 2, 11, 12]), "", "ungradable: 4 of its 12 B-scans have no result"),
        "centre": (scans.volume(blinks=[6]), "", "ungradable: its centre has no result (B-scan 6)"),
        "one seen": (scans.volume(high=[12], blinks=range(1, 12)), "1", "ok"),
    }
    (root := tmp_path / "in").mkdir()
    for name, (volume, *_) in cases.items():
        np.save(root / f"{name}.npy", volume)
    as_series(scans.volume(), root / "gap", "1.3.1")[2].unlink()
    as_series(scans.volume(high=[5]), root / "gap and positive", "1.3.2")[2].unlink()
    (cut := as_series(scans.volume(), root / "cut", "1.3.3")[1]).write_bytes(cut.read_bytes()[:-500])
    expected = {f"{name}.npy": case[1:] for name, case in cases.items()}
    expected |= {"gap": ("", "ungradable: its Instance Numbers have a gap"), "gap and positive": ("1", "ok")}
    rows = infer(run, root, threshold=scans.threshold)
    assert rows.loc["cut", ["decision", "withheld_b_scans"]].tolist() == ["0", "2"] and len(rows) == 7
    for name, (decision, status) in expected.items():
        assert rows.loc[name, "decision"] == decision and rows.loc[name, "status"].startswith(status), name
        assert bool(rows.loc[name, "probability"]) == bool(decision)


def test_each_finding_has_its_own_highest_b_scan():
    rule = DecisionRule(Findings("a,b", levels=("a", "b")), (0.9, 0.2), chosen_on=ThresholdBasis())
    probabilities = [[0.8, 0.1], [0.1, 0.3], [0.5, 0.1]]
    stack = Stack(tuple(StackedScan(n, Path(), None, Verdict(), "", logit(p)) for n, p in enumerate(probabilities, 1)))
    result = decided(Result.of_stack(stack), rule)
    assert expit(result.logits) == pytest.approx([0.8, 0.3])
    assert (stack_columns([result])["deciding_b_scan"][0], result.stack.positive) == (2, (2,))


def test_instances_are_one_volume_only_where_their_headers_make_them_one(tmp_path):
    def blank(count):
        return np.zeros((count, 8, 8), np.uint8)

    def own_series(name, **changes):
        return [
            as_series(blank(1), tmp_path / name, f"1.4.{len(name)}.{n}", **{"InstanceNumber": n} | changes)[0]
            for n in range(1, 7)
        ]

    raster, left = as_series(blank(5), tmp_path, "1.3.1"), as_series(blank(5), tmp_path, "1.3.2", ImageLaterality="L")
    cross, repeats = as_series(blank(2), tmp_path, "1.3.3"), as_series(blank(3), tmp_path, "1.3.4")
    numbered = as_series(blank(2), tmp_path, "1.3.5")
    for position, path in enumerate(numbered, 1):
        save(in_stack(pydicom.dcmread(path), [position]), path)
    beside = as_frames(blank(4), tmp_path / "frames.dcm", SeriesInstanceUID="1.3.1")
    anonymised, lines = own_series("anonymised"), own_series("lines", InstanceNumber=1)
    studies = [
        as_series(blank(1), tmp_path / "s", f"1.5.{n}", InstanceNumber=n, StudyInstanceUID=f"1.6.{n}")[0]
        for n in range(1, 7)
    ]
    singles = [*cross, *repeats, beside, *lines, *studies]
    found = group_b_scans(sorted(tmp_path.rglob("*.dcm")), BSCAN)
    assert sorted(map(sorted, found)) == sorted(map(sorted, [raster, left, numbered, anonymised, *zip(singles)]))


def test_numbered_pictures_are_one_volume_only_if_neighbours_are_alike(scans, tmp_path):
    drifting = [np.roll(scans.pixels[0], row, axis=0) for row in range(24)]
    as_folder(drifting, tmp_path / "volume")
    as_folder(np.random.default_rng(0).permutation(drifting), tmp_path / "unrelated")
    as_folder(drifting[:6], tmp_path / "patients", "{0}_OD_{0}.png")
    found = [source.name.relative_to(tmp_path).parts for source in find_scans(tmp_path, BSCAN)]
    assert [name[0] for name in found] == ["patients"] * 6 + ["unrelated"] * 24 + ["volume"]


@pytest.fixture(scope="module")
def site(scans, tmp_path_factory):
    """A manifest of 12 volumes, of which every other has a positive B-scan."""
    folder = tmp_path_factory.mktemp("site")
    for index in range(12):
        volume = scans.volume(6, start=3 * index)
        volume[2] = scans.pixels[-1 - index] if index % 2 else volume[2]
        np.save(folder / f"{index}.npy", volume)
    rows = [(f"{index}.npy", index % 2, f"local{index}", "majority") for index in range(12)]
    pd.DataFrame(rows, columns=["image", "label", "patient", "group"]).to_csv(folder / "site.csv", index=False)
    return folder / "site.csv"


def adapt(run, manifest, out):
    main(["adapt", str(run), "--manifest", str(manifest), "--out", str(out), "--replicates", "20"])
    return out


def test_evaluation_warns_of_the_threshold_and_leaves_out_a_volume_with_a_training_scan(run, site, tmp_path):
    volume = np.load(site.with_name("0.npy"))
    volume[4] = np.load(run.parent / pd.read_csv(run.parent / "few.csv").query("split == 'train'")["image"].iloc[0])
    np.save(site.with_name("known.npy"), volume)
    site.with_name("more.csv").write_text(site.read_text() + "known.npy,0,other,majority\n")
    flags = {"manifest": site.with_name("more.csv"), "eval_dir": tmp_path, "replicates": 20}
    run_config("evaluate", "oct_resnet_fas", output_dir=run, **flags)
    rows = pd.read_csv(tmp_path / "predictions.csv")
    assert rows["status"].tolist() == ["ok"] * 12 + ["refused: the model was trained or tuned on this image"]
    assert set(rows.query("label == 1")["deciding_b_scan"]) == {3}
    assert "refers volumes more often" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert json.loads((run / "run.json").read_text())["threshold_chosen_on"]["images"] == "single B-scans"


@pytest.fixture(scope="module")
def adapted(run, site):
    return adapt(run, site, site.with_name("adapted"))


def test_a_threshold_from_volumes_is_recorded_and_clears_no_single_b_scan(run, adapted, site, scans, tmp_path, capfd):
    record = json.loads((adapted / "run.json").read_text())
    assert record["threshold_chosen_on"] == {"images": "volumes", "fewest_b_scans": 6, "most_b_scans": 6}
    np.save(site.with_name("low.npy"), scans.pixels[0])
    np.save(site.with_name("high.npy"), scans.pixels[-1])
    reported = pd.read_csv(adapted / "predictions.csv")
    rows = infer(adapted, site.parent, [*reported["image"], "high.npy", "low.npy"])
    assert rows["probability"][:12].astype(float).tolist() == pytest.approx(reported["probability"].tolist(), abs=1e-3)
    assert rows["decision"].tolist() == ["0", "1"] * 6 + ["1", ""]
    said = "".join(capfd.readouterr())
    assert "too few B-scans" in rows.loc["low.npy", "status"] and "too high for a single B-scan" in said
    assert omits(said, "Such volumes")
    site.with_name("mixed.csv").write_text(site.read_text() + "low.npy,0,other,majority\n")
    with pytest.raises((InputError, SystemExit), match="no one threshold suits both"):
        adapt(run, site.with_name("mixed.csv"), tmp_path / "new")


def test_grades_that_are_adapted_on_volumes_are_reported_as_the_new_model_gives_them(run, site, tmp_path):
    """The old calibration lifts the second grade's logit above the first's, so the network cuts it off there."""
    shutil.copytree(run, graded := tmp_path / "graded")
    record, weights = json.loads((run / "run.json").read_text()), torch.load(run / "models" / "model.pt")
    record["settings"] |= {"task": "grades", "levels": ["0", "1", "2"], "positive": ["1", "2"]}
    record["design"] |= {"outputs": 2, "ordered": True}
    (graded / "run.json").write_text(json.dumps(record | {"thresholds": [0.5, 0.5], "cut_points": [0.5, 0.5]}))
    weights |= {
        "head.weight": weights["head.weight"] * torch.tensor([[1.0], [-1.0]]),
        "head.bias": weights["head.bias"] + torch.tensor([0, -20]),
        "calibration": torch.tensor([[1.0, 1.0], [0.0, 40.0]]),
        "threshold": weights["threshold"].repeat(2),
    }
    torch.save(weights, graded / "models" / "model.pt")
    rows = pd.read_csv(site).assign(label=[0, 1] + [0, 2] * 5)  # Each grade then gets a calibration of its own.
    rows.to_csv(manifest := site.with_name("graded.csv"), index=False)
    new = adapt(graded, manifest, tmp_path / "new")
    for model, table in ((new, "predictions.csv"), (graded, "before_after/before.csv")):
        reported = pd.read_csv(new / table)[:4]
        given = [expit(row.logits) for row in TrainedModel(model).predict([site.parent / n for n in reported["image"]])]
        assert reported[["probability_1", "probability_2"]].to_numpy() == pytest.approx(np.array(given), abs=1e-3)


def test_an_explanation_shows_the_highest_b_scan(run, scans, tmp_path):
    from fas_monai.workflows.explain.maps import views_of_volume

    np.save(tmp_path / "volume.npy", volume := scans.volume(high=[9], blinks=[1, 2]))
    np.save(tmp_path / "alone.npy", volume[[0, 8]])
    predictor = TrainedModel(run).predictor()
    views, alone = (views_of_volume(predictor, predictor.read(tmp_path / f"{n}.npy"), 0) for n in ("volume", "alone"))
    assert views["B-scan 9 of 12"] == alone["B-scan 2 of 2"]


def exported_model(run, **options):
    pytest.importorskip("holoscan")
    from fas_monai.deploy.model import ExportedModel

    main(["export", str(run), "--out", str(bundle := run.with_name(f"{run.name} export"))])
    return ExportedModel(bundle, **options), (bundle / "docs" / "README.md").read_text(encoding="utf-8")


def illustrations(report):
    items = (item for element in report.iterall() if element.keyword == "ContentSequence" for item in element.value)
    found = (item.ReferencedSOPSequence[0] for item in items if item.ConceptNameCodeSequence[0].CodeValue == "121080")
    return [(one.ReferencedSOPInstanceUID, one.get("ReferencedFrameNumber")) for one in found]


def test_the_service_cites_and_shows_the_deciding_b_scan_and_a_second_run_adds_nothing(run, scans, tmp_path):
    model, card = exported_model(run, threshold=scans.threshold)
    from test_deploy import assert_valid, comments
    from test_referrals import deploy
    from test_visit_pdf import page_in, pictures_on

    from fas_monai.deploy.folder import Deployment
    from fas_monai.deploy.serve.inbox import Inbox
    from fas_monai.deploy.serve.worker import Worker

    assert "threshold was chosen on single B-scans" in card
    right, left, out = scans.volume(high=[9, 2]), scans.volume(high=[4], start=5), tmp_path / "out"
    files = [as_frames(right, tmp_path / "in" / "right.dcm", SOPInstanceUID="1.4.1")]
    files += as_series(left, tmp_path / "in", ImageLaterality="L")
    (tmp_path / "inbox").mkdir()
    worker = Worker(Deployment(out, model), inbox := Inbox(tmp_path / "inbox", 99), wait=0)
    for path in files[::-1]:
        inbox.add(path.read_bytes(), "S1", pydicom.dcmread(path).SOPInstanceUID)
    while worker.step():
        pass
    worker.write_tables()
    rows = pd.read_csv(out / "results.csv", dtype=str, keep_default_na=False).groupby("eye")
    columns = ["deciding_b_scan", "deciding_sop_instance_uid", "deciding_frame"]
    assert rows[columns].first().to_numpy().tolist() == [["4", "1.3.1.4", ""], ["9", "1.4.1", "4"]]
    assert rows.size().tolist() == [12, 1] and len(list(out.glob("*.dcm"))) == 2
    (report,) = map(pydicom.dcmread, (out / "referrals").iterdir())
    assert illustrations(report) == [("1.3.1.4", None), ("1.4.1", 4)]
    assert np.array_equal(pydicom.dcmread(files[0]).pixel_array[4 - 1], right[8])
    _, page, text = page_in(out / "pdf")
    assert "B-scan 9 of 12" in text and all("refers volumes more often" in said for said in (text, comments(report)))
    for picture, volume, number in zip(pictures_on(page), (right, left), (9, 4), strict=True):
        shown = np.asarray(picture.get_bitmap().to_pil().convert("L")).ravel()
        assert np.corrcoef(shown, volume.reshape(12, -1))[0, 1:].argmax() + 1 == number
    reports = set(out.rglob("*.dcm"))
    assert deploy(tmp_path, model)["referral"].tolist() == ["refer"] and set(out.rglob("*.dcm")) == reports
    assert_valid(out)
    assert_valid(out / "referrals")


@pytest.mark.slow
def test_a_single_b_scan_neither_clears_nor_holds_up_an_eye_at_a_threshold_for_volumes(adapted, scans, tmp_path):
    model, card = exported_model(adapted)
    from test_referrals import deploy

    assert "threshold was chosen on volumes of 6 B-scans" in card
    as_frames(scans.volume(6), tmp_path / "in" / "right.dcm")
    as_series(scans.volume(1), tmp_path / "in", "1.3.1")
    as_series(scans.volume(2, start=9), tmp_path / "in", "1.3.2", ImageLaterality="L")
    (row,) = deploy(tmp_path, model).to_dict("records")
    assert (row["right"], row["left"], row["referral"]) == ("negative", "ungradable", "retake")
    assert "too few B-scans" in row["note"]
