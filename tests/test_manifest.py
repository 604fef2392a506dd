import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fas_monai import InputError
from fas_monai.images.decode import decode
from fas_monai.tables.manifest import Layout, Manifest
from fas_monai.tables.splits import split_by_patient

CLEAN = (
    "image,label,patient,split,sex,age\na/1.png,1,007,train,Female,39.5\nb.png,0,7,val,None,40\nc.png,0,8,test,,61\n"
)


def read(path, text=None, **layout):
    if text is not None:
        path.write_bytes(text.encode())
    layout = Layout(**layout)
    manifest = Manifest(layout.read(path), layout, path.parent)
    manifest.problems.raise_any()
    return manifest


def content(manifest):
    groups = [manifest.groups.names[code].casefold() if code >= 0 else None for code in manifest.groups.codes]
    return (
        [path.name for path in manifest.paths],
        list(manifest.labels),
        list(manifest.patients),
        list(manifest.split),
        groups,
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n").replace("/", "\\"),
        lambda text: text.replace(",", ";").replace("39.5", "39,5"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , "),
        lambda text: "Our cohort, 2024\n\n" + text.replace("\n", "\n,,,,,\n\n"),
        lambda text: (
            text.replace("image,label", "Image,LABEL").replace("train", "Training").replace("Female", " FEMALE ")
        ),
        lambda text: text.replace("png,1", "png,Yes").replace("png,0", "png,0.0"),
    ],
)
def test_files_as_people_save_them(tmp_path, change):
    manifest = read(tmp_path / "m.csv", change(CLEAN), attribute=["sex", "age:40:60"])
    groups = ["female \N{MULTIPLICATION SIGN} under 40", "none \N{MULTIPLICATION SIGN} 40 to under 60", None]
    assert content(manifest) == (
        ["1.png", "b.png", "c.png"],
        [1, 0, 0],
        ["007", "7", "8"],
        ["train", "val", "test"],
        groups,
    )
    assert manifest.paths[0].parent.name == "a"


def test_a_workbook_equals_its_csv(tmp_path):
    expected = content(read(tmp_path / "m.csv", CLEAN, attribute=["sex+age:40"]))
    rows = pd.read_csv(tmp_path / "m.csv", dtype={"patient": str}, keep_default_na=False)
    with pd.ExcelWriter(tmp_path / "m.xlsx") as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="notes")
        rows.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
    assert content(read(tmp_path / "m.xlsx", attribute=["sex+age:40"])) == expected


def test_flags_map_columns_grades_and_unknown_groups(tmp_path):
    text = "file,grade,race\na,0,Asian\nb,2,asian\nc,4,declined\nd,1,None\n"
    layout = {"image_column": "file", "label_column": "grade", "attribute": ["race"], "unknown": ["Declined"]}
    manifest = read(tmp_path / "m.csv", text, positive=["2", "3", "4"], **layout)
    assert list(manifest.labels) == [0, 1, 1, 0]
    assert (list(manifest.groups.codes), manifest.groups.names) == ([0, 0, -1, 1], ["Asian", "None"])
    with pytest.raises(InputError, match="row 6: grade is 'pending'"):
        read(tmp_path / "m.csv", text + "e,pending,Asian\n", positive=["2", "3", "4"], **layout)


def test_every_problem_is_listed_with_its_row(tmp_path):
    text = CLEAN + "\nd.png,2,007,test,F,old\nb.png,1,,tset,F,3\n"
    with pytest.raises(InputError) as caught:
        read(tmp_path / "m.csv", text, attribute=["age:40"])
    for part in (
        "row 2: patient '007' is in more than one split: train in row 2, test in row 6",
        "row 6: label is '2'",
        "row 6: age is 'old'",
        "row 7: b.png is also in row 3",
        "row 7: patient is empty",
        "row 7: split is 'tset'",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"image,label\n", "no rows"),
        (b"image,lable\na,1\n", "Did you mean 'lable'.*'image', 'lable'"),
        (b"image,label,Label \na,1,0,0\n", "more cells than its header in rows 2"),
        (b"image,label,label\na,1,0\n", "2 columns named"),
        ("image,label\n眼\u3000底,1\n".encode("shift_jis"), "not UTF-8, UTF-16 or Windows-1252"),
        (b'image,label\n"a,1\nb,0\nc,1\n', "quotation mark"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, data, message):
    (tmp_path / "m.csv").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "m.csv")


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 1), st.integers(-1, 2)), min_size=1, max_size=80))
def test_a_split_never_shares_a_patient_and_ignores_row_order(rows):
    patients, labels, groups = np.array(rows).T
    split = split_by_patient(patients, labels, groups, seed=0)
    assert pd.Series(split).groupby(patients).nunique().max() == 1
    assert list(split_by_patient(patients[::-1], labels[::-1], groups[::-1], seed=0)) == list(split[::-1])


def test_a_split_is_stratified():
    labels, groups = np.arange(1000) < 200, np.arange(1000) % 10 == 0
    shares = pd.crosstab([labels, groups], split_by_patient(np.arange(1000), labels, groups, 0), normalize="index")
    np.testing.assert_allclose(shares[["train", "val", "test"]], [[0.7, 0.1, 0.2]] * 4, atol=0.051)


def test_odir_as_distributed(real_data, tmp_path, command):
    command("manifest", "odir", real_data / "odir5k", "--out", tmp_path / "m.csv")
    made, fixed = read(tmp_path / "m.csv"), read(real_data / "odir5k" / "manifest.csv")
    assert set(zip(made.paths, made.labels, made.patients, strict=True)) == set(
        zip(fixed.paths, fixed.labels, fixed.patients, strict=True)
    )
    assert "1" not in set(made.table.column("age"))
    layout = Layout(task="grades", label_column="grade", positive=["2", "3", "4"])
    tables = tmp_path / "m.csv", real_data / "odir5k" / "grades.csv"
    ours, theirs = (Manifest(layout.read(path), layout, path.parent) for path in tables)
    assert dict(zip(ours.paths, ours.strata, strict=True)) == dict(zip(theirs.paths, theirs.strata, strict=True))
    layout = Layout(task="findings", label_column="N,D,G,C,A,H,M,O")
    findings = pd.read_csv(real_data / "odir5k" / "full_df.csv")[list("NDGCAHMO")]
    np.testing.assert_array_equal(Manifest(layout.read(tables[0]), layout, tmp_path).targets, findings)
    with pytest.raises(SystemExit, match="--overwrite"):
        command("manifest", "odir", real_data / "odir5k", "--out", tmp_path / "m.csv")


def test_odirs_grades_are_each_eyes_own_and_replace_a_manifest_without_them(tmp_path, command):
    grades = {
        "normal fundus": "0",
        "Mild nonproliferative retinopathy\N{FULLWIDTH COMMA}severe non-proliferative retinopathy": "3",
        "severe proliferative diabetic retinopathy": "4",
        "diabetic retinopathy": "ungradable",
        "low image quality": "ungradable",
    }
    (tmp_path / "preprocessed_images").mkdir()
    names = [f"{number}_left.jpg" for number in range(len(grades))]
    for name in names:
        (tmp_path / "preprocessed_images" / name).touch()
    rows = {
        "ID": range(len(grades)),
        "Patient Age": 50,
        "Patient Sex": "Male",
        "D": 1,
        "labels": "D",
        "filename": names,
    }
    keywords = {"Left-Diagnostic Keywords": list(grades), "Right-Diagnostic Keywords": "mild nonproliferative"}
    for columns in (rows, rows | keywords):
        pd.DataFrame(columns).to_csv(tmp_path / "full_df.csv")
        command("manifest", "odir", tmp_path, "--out", tmp_path / "m.csv", "--overwrite")
    assert pd.read_csv(tmp_path / "m.csv")["grade"].tolist() == list(grades.values())


@pytest.mark.parametrize(("modality", "dims", "rows"), [("slo", 2, 3), ("oct", 3, 2)])
def test_fairvision_on_synthetic_files_of_its_layout(tmp_path, command, modality, dims, rows):
    images = {"oct_bscans": np.ones((8, 20, 20)), "slo_fundus": np.ones((20, 20))}
    people = [
        ("Training", images | {"dr_subtype": "pdr", "race": 1, "male": 0, "hispanic": -1, "language": 1}),
        ("Validation", images | {"dr_subtype": "moderate.npdr", "race": "Asian", "male": 1, "maritalstatus": 3}),
        ("Test", {"oct_bscans": [], "slo_fundus": [], "dr_subtype": "severe.npdr", "race": -1}),
    ]
    for number, (split, arrays) in enumerate(people, 1):
        (folder := tmp_path / "DR" / split).mkdir(parents=True)
        np.savez(folder / f"data_{number:05d}.npz", **arrays)
        Image.new("L", (20, 20)).save(folder / f"slo_{number:05d}.jpg")
    command("manifest", "fairvision", tmp_path, "--modality", modality, "--out", tmp_path / "m.csv")
    table = pd.read_csv(tmp_path / "m.csv", keep_default_na=False).sort_values("patient")
    expected = [[1, "train", "black", "female", ""], [0, "val", "asian", "male", ""], [1, "test", "", "", ""]]
    assert table[["label", "split", "race", "gender", "ethnicity"]].to_numpy().tolist() == expected[:rows]
    assert table["grade"].tolist() == [4, 2, 3][:rows]
    assert {decode(path, dims).shape[-2:] for path in read(tmp_path / "m.csv").paths} == {(20, 20)}
