"""What the audit reports by patient is what a clinic gets from deployment."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import omits, run_config
from PIL import Image
from retinas import retina

from benchmarks.deployed_run import patients
from benchmarks.spoiled_images import FAULTS
from fas_monai import audit_predictions
from fas_monai.runs import TrainedModel

pytest.importorskip("holoscan")


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    """Synthetic patients with up to three images of an eye, of which some are blurred or of no known eye."""
    rng, rows, root = np.random.default_rng(0), [], tmp_path_factory.mktemp("one rule")
    for patient, split in enumerate(["train"] * 8 + ["val"] * 12 + ["test"] * 30):
        eyes = ["left", "right"] if split != "test" else rng.choice(["left", "right"] * 4 + [""], rng.integers(1, 6))
        for eye in eyes:
            grade, oedema = patient % 4, int(patient % 5 == 0)
            pixels = retina(len(rows), side=160, lesions=grade > 1 or oedema)
            pixels = FAULTS["blurred"](pixels) if split == "test" and rng.random() < 0.2 else pixels
            Image.fromarray(pixels).save(root / (name := f"{len(rows)}.png"))
            rows.append((name, grade, oedema, patient, eye, split, "FM"[patient // 4 % 2]))
    columns = ["image", "grade", "oedema", "patient", "eye", "split", "sex"]
    pd.DataFrame(rows, columns=columns).to_csv(root / "m.csv", index=False)
    flags = {"manifest": root / "m.csv", "task": "grades", "label_column": "grade", "positive": "2,3"}
    flags |= {"refer": "oedema", "attribute": "sex", "unit": "patient", "specificity": 0.8, "batch_size": 4}
    run_config("train", output_dir=root / "run", **tiny | flags)
    return root / "run"


def test_the_audit_and_deployment_agree_on_every_patient(run):
    found = patients(run)
    assert found["deploy"].tolist() == pytest.approx(found["audit"].tolist(), abs=1e-12)
    assert found["deploy"].between(0, 1, "neither").all()


def test_a_threshold_of_the_audit_means_what_it_does_in_deployment(run):
    def overall(data, **options):
        found = audit_predictions(data, unit="patient", replicates=20, **options).metrics
        return found.query("attribute == ''").set_index("metric")["value"]

    rows, rule = pd.read_csv(run / "predictions.csv"), TrainedModel(run).rule()
    probabilities = rows[[f"probability_{name}" for name in (1, 2, 3, "oedema")]].to_numpy()
    columns = {"score": "probability", "label": "referral_label", "groups": "sex", "decision": "decision"}
    floor, names = overall(run, sensitivity=0.5), ["sensitivity", "specificity"]
    for threshold, found in (
        (1.0, overall(run, threshold=1.0)[names]),
        (floor["floor_threshold"], floor[[f"floor_{name}" for name in names]]),
    ):
        deployed = rows.assign(decision=rule.with_threshold(threshold).decide(probabilities))
        assert found.tolist() == pytest.approx(overall(deployed, **columns)[names].tolist())


def test_with_refer_each_finding_is_stated_with_its_own_threshold(run, command, tmp_path):
    from test_deploy import assert_valid, comments, reports
    from test_referrals import deploy, photograph, visit_reports
    from test_visit_pdf import page_in

    from fas_monai.deploy.model import ExportedModel

    command("export", run, "--out", tmp_path / "model")
    model, out = ExportedModel(tmp_path / "model"), tmp_path / "out"
    # Oedema alone refers, at a threshold that the highest probability may well lie below.
    model.rule = replace(model.rule, thresholds=(0.97, 0.98, 0.99, 0.0001), cut_points=(0.97, 0.98, 0.99))
    photograph(tmp_path, retina(0, side=160), "p", "L")
    assert deploy(tmp_path, model)["referral"].tolist() == ["refer"]
    (row,) = pd.read_csv(out / "results.csv").to_dict("records")
    assert row["probability"] == max(row["probability_2"], row["probability_oedema"]) and np.isnan(row["threshold"])
    assert [row[f"threshold_{name}"] for name in (2, "oedema")] == [0.98, 0.0001]
    assert [row[name] for name in ("decision", "decision_2", "decision_oedema")] == [1, 0, 1]
    ((report, _),) = reports(out).values()
    stated = [
        (
            [item.value for item in group.get_measurements()],
            [item.value.meaning for item in group.get_qualitative_evaluations()[:1]],
        )
        for group in report.content.get_image_measurement_groups()
    ]
    assert stated[0] == (pytest.approx([row["probability"]]), ["Present"])
    assert stated[2] == (pytest.approx([row["probability_2"], 0.98]), ["Absent"])
    assert stated[4] == (pytest.approx([row["probability_oedema"], 0.0001]), ["Present"])
    rule = "reaches 0.9800 for grade 2 or more, or 0.9900 for grade 3 or more, or 0.0001 for oedema."
    for text in (comments(visit_reports(out / "referrals")["p"]), page_in(out / "pdf")[2]):
        assert rule in text and omits(text, "at the threshold")
    assert_valid(out)
