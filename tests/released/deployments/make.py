"""Stores a deployment's folder as this checkout writes it: python -m tests.released.deployments.make

The model is the export in format3.tar.xz, and the images are synthetic.
"""

import json
import tarfile
import tempfile
from pathlib import Path

from fas_monai.cli import main
from tests.dicom_files import ophthalmic, save
from tests.retinas import retina


def write_images(folder):
    for i, (patient, study, eye) in enumerate([("two eyes", 1, "L"), ("two eyes", 1, "R"), ("one eye", 2, "L")]):
        uids = {"StudyInstanceUID": f"1.2.{study}", "SeriesInstanceUID": f"1.3.{i}", "SOPInstanceUID": f"1.4.{i}"}
        save(ophthalmic(retina(i, 128), PatientID=patient, ImageLaterality=eye, **uids), folder / f"IM{i}")
    (folder / "notes.txt").write_text("not an image")


if __name__ == "__main__":
    here = Path(__file__).parent
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        with tarfile.open(here.parent / "format3.tar.xz") as archive:
            archive.extractall(root, filter="data")
        write_images(root / "in")
        main(["deploy", f"{root}/export", "--input", f"{root}/in", "--out", f"{root}/out", "--threshold", "1"])
        version = json.loads((root / "out" / "deploy.json").read_text())["format_version"]
        with tarfile.open(here / f"format{version}.tar.xz", "w:xz") as archive:
            archive.add(root / "out", "out")
