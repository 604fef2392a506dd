"""What the audit reports by patient is what a clinic gets from deployment."""

import numpy as np
import pandas as pd
import pytest
from conftest import run_config
from PIL import Image
from retinas import retina

from benchmarks.deployed_run import patients
from benchmarks.spoiled_images import FAULTS

pytest.importorskip("holoscan")


def test_the_audit_and_deployment_agree_on_every_patient(tiny, tmp_path):
    """Synthetic patients with up to three images of an eye, of which some are blurred or of no known eye."""
    rng, rows = np.random.default_rng(0), []
    for patient, split in enumerate(["train"] * 8 + ["val"] * 12 + ["test"] * 30):
        eyes = ["left", "right"] if split != "test" else rng.choice(["left", "right"] * 4 + [""], rng.integers(1, 6))
        for eye in eyes:
            grade, oedema = patient % 4, int(patient % 5 == 0)
            pixels = retina(len(rows), side=160, lesions=grade > 1 or oedema)
            pixels = FAULTS["blurred"](pixels) if split == "test" and rng.random() < 0.2 else pixels
            Image.fromarray(pixels).save(tmp_path / (name := f"{len(rows)}.png"))
            rows.append((name, grade, oedema, patient, eye, split, "FM"[patient // 4 % 2]))
    columns = ["image", "grade", "oedema", "patient", "eye", "split", "sex"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "m.csv", index=False)
    flags = {"manifest": tmp_path / "m.csv", "task": "grades", "label_column": "grade", "positive": "2,3"}
    flags |= {"refer": "oedema", "attribute": "sex", "unit": "patient", "specificity": 0.8, "batch_size": 4}
    run_config("train", output_dir=tmp_path / "run", **tiny | flags)
    found = patients(tmp_path / "run")
    assert found["deploy"].tolist() == pytest.approx(found["audit"].tolist(), abs=1e-12)
    assert found["deploy"].between(0, 1, "neither").all()
