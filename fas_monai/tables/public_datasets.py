"""Manifests for public data sets, from their files as they are distributed."""

import logging
import re
from pathlib import Path

import numpy as np
import pandas as pd

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.core.eye_words import SIDES
from fas_monai.core.text import as_text
from fas_monai.stats.groups import fold
from fas_monai.tables.columns import read_ids, read_labels, read_numbers
from fas_monai.tables.reading import read_table

logger = logging.getLogger(__name__)

_SPLITS = {"training": "train", "train": "train", "validation": "val", "val": "val", "test": "test"}
_SUMMARY = "data_summary_dr.csv"
_SUBTYPES = {
    "not.in.icd.table": 0,
    "no.dr.diagnosis": 0,
    "mild.npdr": 1,
    "moderate.npdr": 2,
    "severe.npdr": 3,
    "pdr": 4,
}
_VISION_THREATENING = 3
_FINDINGS = ("N", "D", "G", "C", "A", "H", "M", "O")
_KEYWORDS = {"left": "Left-Diagnostic Keywords", "right": "Right-Diagnostic Keywords"}
_GRADES = {4: r"(?<!non)proliferative", 3: "severenonprolif", 2: "moderatenonprolif", 1: "mildnonprolif"}
_NO_GRADE = "^$|diabeticretinopathy|nonprolif|lowimagequality|nofundusimage|anteriorsegmentimage"
# The manifest's column: the key in a FairVision file, and the name of each code.
_DEMOGRAPHICS = {
    "race": ("race", ("asian", "black", "white")),
    "gender": ("male", ("female", "male")),
    "ethnicity": ("hispanic", ("non-hispanic", "hispanic")),
    "language": ("language", ("english", "spanish", "other languages")),
    "maritalstatus": ("maritalstatus", ("married or partnered", "single", "divorced", "widowed", "legally separated")),
}


def _without_missing(rows: pd.DataFrame, present: list[bool], folder: Path) -> pd.DataFrame:
    if not any(present):
        raise InputError(f"None of the {len(rows):,} images is under {folder}.")
    if missing := [path.name for path, there in zip(rows["image"], present, strict=True) if not there]:
        logger.warning("Left out %d rows whose image is missing or empty: %s.", len(missing), listing(missing))
    return rows[present]


def _eye_grade(keywords: str) -> int | str:
    """The highest grade that the readers state. DR without a stated grade is ungradable, not grade 0."""
    letters = re.sub("[^a-z]", "", keywords.lower())
    grade = next((grade for grade, words in _GRADES.items() if re.search(words, letters)), 0)
    return grade or ("ungradable" if re.search(_NO_GRADE, letters) else 0)


def odir(folder: Path, encoding: str | None = None) -> pd.DataFrame:
    """ODIR-5K in Kaggle's layout. The label is the patient's `D`, as in the paper; `eye_label` is the eye's own."""
    table = read_table(
        folder / "full_df.csv", ["ID", "Patient Age", "Patient Sex", "D", "labels", "filename"], encoding=encoding
    )
    problems = Problems(table.source)
    names, age = table.column("filename"), table.column("Patient Age")
    placeholder = age.index[age != ""][read_numbers(age[age != ""], problems) == 1]
    rows = pd.DataFrame(
        {
            "image": [folder / "preprocessed_images" / name for name in names],
            "label": read_labels(table.column("D"), (), problems),
            "patient": read_ids(table.column("ID"), problems),
            "sex": table.column("Patient Sex"),
            "age": age.mask(age.index.isin(placeholder), ""),
            "eye": names.str.lower().str.extract(f"({'|'.join(SIDES)})")[0],
            "eye_label": table.column("labels").str.contains("D").astype(int),
        }
    )
    if all(map(table.find, _KEYWORDS.values())):
        left, right = (table.column(name).where(rows["eye"] == eye, "") for eye, name in _KEYWORDS.items())
        rows["grade"] = (left + right).map(_eye_grade)
    if all(map(table.find, _FINDINGS)):
        rows = rows.assign(**{name: read_labels(table.column(name), (), problems) for name in _FINDINGS})
    if lacking := [name for name in (*_KEYWORDS.values(), *_FINDINGS) if not table.find(name)]:
        logger.warning("The manifest lacks grades or findings, since full_df.csv has no %s.", listing(lacking))
    problems.raise_any()
    return _without_missing(rows, [path.is_file() for path in rows["image"]], folder)


def _named(value: object, key: str, names: tuple[str, ...]) -> str:
    text = fold(value)
    if text in ("-1", "unknown", ""):
        return ""
    code = {"no": "0", "false": "0", "yes": "1", "true": "1"}.get(text, text)
    if not re.fullmatch(r"-?\d+", code):
        return text
    if not 0 <= int(code) < len(names):
        raise InputError(f"{key} has the code {text}, not -1 to {len(names) - 1}")
    return names[int(code)]


def _fairvision_row(path: Path, modality: str) -> tuple[dict[str, object], bool]:
    """One patient's row, and whether the image has any pixels."""
    with np.load(path, allow_pickle=False) as file:
        subtype = fold(file["dr_subtype"].item())
        if subtype not in _SUBTYPES:
            raise InputError(f"dr_subtype is {subtype!r}, not one of {listing(_SUBTYPES)}")
        grade = _SUBTYPES[subtype]
        row: dict[str, object] = {"image": path, "label": int(grade >= _VISION_THREATENING), "patient": path.stem}
        row["split"] = _SPLITS[path.parent.name.lower()]
        for column, (key, names) in _DEMOGRAPHICS.items():
            row[column] = _named(file[key].item(), key, names) if key in file else ""
        row["grade"] = grade
        if "age" in file:
            row["age"] = as_text(file["age"].item())
        # The header tells an empty array without reading a volume of 40 MB.
        key, has_pixels = "oct_bscans" if modality == "oct" else "slo_fundus", False
        if key in file:
            with file.zip.open(f"{key}.npy") as member:
                np.lib.format.read_magic(member)
                shape = np.lib.format.read_array_header_1_0(member)[0]
                has_pixels = len(shape) > 1 and min(shape) > 0
    photograph = path.with_name(path.stem.replace("data", "slo") + ".jpg")
    if modality == "slo" and not has_pixels and photograph.is_file():
        return row | {"image": photograph}, True
    return row | {"image": path}, has_pixels


def fairvision(folder: Path, modality: str, encoding: str | None = None) -> pd.DataFrame:
    """The DR part of Harvard-FairVision. Vision-threatening DR is positive."""
    if modality not in ("slo", "oct"):
        raise InputError(f"--modality must be slo or oct, got {modality!r}.")
    root = folder / "DR" if (folder / "DR").is_dir() else folder
    # The hub's copy has the splits in DR/Dataset and the table in DR/ReadMe. The authors' has the table beside DR.
    found = (path for pattern in ("*/data_*.npz", "[Dd]ataset/*/data_*.npz") for path in root.glob(pattern))
    files = sorted(path for path in found if path.parent.name.lower() in _SPLITS)
    if not files:
        raise InputError(f"{root} has no Training, Validation or Test folder with files such as data_00001.npz.")
    candidates = [*root.glob(f"**/{_SUMMARY}"), root.parent / _SUMMARY, root.parent / "ReadMe" / _SUMMARY]
    ages = {}
    if summary := next(filter(Path.is_file, candidates), None):
        table = read_table(summary, ["filename", "age"], encoding=encoding)
        ages = dict(zip(table.column("filename"), table.column("age"), strict=True))
    else:
        logger.warning("There is no %s in or beside %s, and only that table has the ages.", _SUMMARY, root)
    problems, rows, present = Problems(str(root)), [], []
    for path in files:
        try:
            row, has_pixels = _fairvision_row(path, modality)
        except Exception as error:  # NumPy and zipfile raise many types for a damaged file.
            problems.add(-1, f"{path.relative_to(root)}: {error}")
            continue
        rows.append(row | ({"age": ages[path.name]} if path.name in ages else {}))
        present.append(has_pixels)
    problems.raise_any()
    return _without_missing(pd.DataFrame(rows), present, folder)
