"""A run's test patients through `fas-monai deploy`, beside the audit of the same patients."""

import tempfile
from pathlib import Path

import fire
import numpy as np
import pandas as pd
from PIL import Image

from fas_monai import audit_predictions
from fas_monai.cli import main
from fas_monai.runs import TrainedModel
from tests.dicom_files import ophthalmic, save

METRICS = ["sensitivity", "specificity", "retake_rate", "sensitivity_from_retakes"]


def write_test_patients(run, folder):
    """Each test photograph as DICOM, in one study for each patient. Returns each patient's label."""
    manifest = TrainedModel(run).manifest()
    units, rows = manifest.units(), np.flatnonzero(manifest.split == "test")
    sides = manifest.table.column("eye").str[:1].str.upper().to_numpy()
    for row in rows:
        pixels = np.asarray(Image.open(manifest.paths[row]).convert("RGB"))
        who = {"PatientID": str(units.patient[row]), "StudyInstanceUID": f"1.2.{units.patient[row]}"}
        save(ophthalmic(pixels, ImageLaterality=sides[row] or None, **who), folder / f"{row}.dcm")
    return pd.Series(manifest.labels[rows]).groupby(units.patient[rows]).max()


def patients(run):
    """The metrics by patient, from the audit and from the answers of deployment."""
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        is_positive = write_test_patients(run, root / "in") == 1
        main(["export", str(run), "--out", str(root / "model")])
        main(["deploy", str(root / "model"), "--input", str(root / "in"), "--out", str(root / "out")])
        answers = pd.read_csv(root / "out" / "referrals.csv", index_col="patient_id")["referral"][is_positive.index]
    is_cleared, is_retake = answers == "no referral", answers == "retake"
    shares = ~is_cleared[is_positive], is_cleared[~is_positive], is_retake, is_retake[is_positive]
    audit = audit_predictions(run, unit="patient", replicates=20).metrics.query("attribute == ''").set_index("metric")
    table = pd.DataFrame({"deploy": [share.mean() for share in shares], "audit": audit["value"][METRICS]}, METRICS)
    return table.assign(counted=[f"{share.sum()} of {len(share)}" for share in shares])


if __name__ == "__main__":
    fire.Fire(patients, serialize=str)
