"""`fas-monai serve` between dcmtk's storescu and Orthanc."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice, pairwise, product
from pathlib import Path

import fire
import numpy as np
import pandas as pd

from benchmarks.harness import train_config, write_images
from fas_monai.deploy.ledger import LEDGER, transaction
from fas_monai.deploy.schema import REPORT_FOLDERS, Report
from fas_monai.deploy.tables import REFERRALS, RESULTS
from tests.clinic import retaken
from tests.dicom_files import ophthalmic, save
from tests.hospital import FORWARD, Hospital, chain, cited, until
from tests.retinas import retina

TABLES = RESULTS, REFERRALS


def is_idle(out):
    """Every image has its row, every visit its answer, and the archive every report."""
    with transaction(out / LEDGER, writes=False) as ledger:
        if list(ledger.open_visits()) or ledger.unfiled() or any(list(ledger.due(kind)) for kind in REPORT_FOLDERS):
            return False
        if any((state := ledger.table(name)).is_stale or ledger.lines(name, state.last_row) for name in TABLES):
            return False
        return not any((out / "incoming").glob("[0-9]*"))


def is_finished(out, images):
    with transaction(out / LEDGER, writes=False) as ledger:
        has_all = len(ledger.images()) == images
    return has_all and is_idle(out)


def usage(process):
    """Its seconds of CPU, and its resident megabytes."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds, int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def run_module(*arguments):
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def tiny_model(root):
    manifest = write_images(root / "training", (128, 128), 16)
    flags = ["--backbone", "test_resnet", "--image_size", 32, "--pretrained", "false", "--views", 1, "--epochs", 1]
    flags += ["--manifest", manifest, "--method", "plain", "--report", "false", "--output_dir", root / "run"]
    run_module("monai.bundle", "run", "--config_file", train_config("fundus_resnet_fas"), *flags)
    run_module("fas_monai", "export", root / "run", "--out", root / "model", "--finding", "synthetic lesions")
    return root / "model"


def check_visits(archived, out, expected):
    """Prints what became of the visits. `expected` has the images of each study."""
    of_study = defaultdict(list)
    for report in archived:
        if report.SeriesNumber == 9001:
            of_study[report.StudyInstanceUID].append(report)
    chains = {study: chain(reports) for study, reports in of_study.items()}
    steps = Counter(cited(old) < cited(new) for own in chains.values() for old, new in pairwise(own))
    last = {study: own[-1] for study, own in chains.items() if own}
    print(f"Visits: {len(expected)}. Their reports: {sum(map(len, of_study.values()))}.")
    print(f"Replacements after a later image: {steps[True]}. Doubled, with no further image: {steps[False]}.")
    in_folder = {path.stem for path in (out / "referrals").glob("*.dcm")}
    return {
        "Each visit's reports form one chain": set(last) == set(expected),
        "Each replacement cites more images than its predecessor": not steps[False],
        "Each visit's current report cites just its images": {uid: cited(own) for uid, own in last.items()} == expected,
        "referrals/ has just the current reports": in_folder == {own.SOPInstanceUID for own in last.values()},
        "pdf/ has one report for each visit": len(list((out / "pdf").glob("*.dcm"))) == len(expected),
        "Each visit has one row": sorted(pd.read_csv(out / "referrals.csv")["study_uid"]) == sorted(expected),
    }


def endurance(images=1000, senders=4, kills=20, further=1000, seed=0, bundle=None):
    """Synthetic images and a tiny network. A camera sends a visit at a time, and repeats what was not confirmed.

    The archive is killed for the middle third of the kills. Then one process gets `further` images, for memory.
    """
    rng, pixels = np.random.default_rng(seed), [retina(i, 128) for i in range(20)]
    with tempfile.TemporaryDirectory() as name, Hospital(name) as hospital, ThreadPoolExecutor(senders) as cameras:
        root, confirmed, paths = Path(name), [], []
        for i in range(images + further):
            who = {"PatientID": str(i // 4), "StudyInstanceUID": f"1.2.{i // 4}", "SOPInstanceUID": f"1.3.{i}"}
            paths.append(
                save(
                    ophthalmic(retaken(pixels[i % 20], i), ImageLaterality="LR"[i % 2], **who), root / "in" / f"1.3.{i}"
                )
            )

        def camera(own):
            for start in range(0, len(own), 4):
                visit = own[start : start + 4]
                while visit := visit[len(done := hospital.send(visit)) :]:
                    confirmed.extend(done)
                    time.sleep(0.5)
                confirmed.extend(done)
                time.sleep(0.8)

        def send(part):
            return [
                cameras.submit(camera, [p for i, p in enumerate(part) if i // 4 % senders == n]) for n in range(senders)
            ]

        flags, archive = (bundle or tiny_model(root), "--forward", FORWARD, "--wait", 1), hospital.start_archive()
        sending, busy = send(paths[:images]), 0
        for kill in range(kills):
            service = hospital.start_service(*flags)
            time.sleep(rng.uniform(0.5, 4))
            if kill == kills // 3:
                archive.kill()
            if kill == 2 * kills // 3:
                archive = hospital.start_archive()
            service.kill()
            service.wait()
            busy += not is_finished(hospital.out, images)
        service = hospital.start_service(*flags)
        for job in sending:
            job.result()
        until(lambda: is_finished(hospital.out, images), 3600, 0.5)
        # Orthanc holds one instance for each UID, but its own kill can leave a file that its index never took in.
        rows, files = pd.read_csv(hospital.out / "results.csv"), hospital.archived()
        archived = {report.SOPInstanceUID: report for report in files}.values()
        once, expected = Counter(path.name for path in confirmed), defaultdict(set)
        for i in range(images):
            expected[f"1.2.{i // 4}"].add(f"1.3.{i}")
        in_archive = Counter(uid for report in archived if report.SeriesNumber == 9000 for uid in cited(report))
        in_folder = {path.stem for path in hospital.out.rglob("2.25.*.dcm")}
        replaced = {path.stem for path in hospital.out.glob("superseded/*.dcm")}
        print(f"Kills with work in hand: {busy} of {kills}. Images confirmed: {len(once)}.")
        print(f"Their rows: {dict(Counter(rows['status']))}.")
        print(f"Orthanc has {len(archived)} reports. Second files of one report: {len(files) - len(archived)}.")
        checks = {
            "Orthanc has each report that holds, and none that the folder lacks": (
                in_folder - replaced <= {report.SOPInstanceUID for report in archived} <= in_folder
            ),
            "Each confirmed image has one row": Counter(rows.sop_instance_uid) == once,
            "Each confirmed image has one archived report": in_archive == once,
            **check_visits(archived, hospital.out, expected),
        }
        memory = []
        for part in filter(len, np.array_split(np.array(paths[images:]), 5)):
            list(cameras.map(hospital.send, filter(len, np.array_split(part, senders))))
            until(lambda part=part: is_finished(hospital.out, paths.index(part[-1]) + 1), 3600, 0.5)
            memory.append(round(usage(service)[1]))
        if memory:
            print(f"Resident megabytes after each further {further // 5} images: {memory}.")
        checks["The log has no traceback"] = "Traceback" not in hospital.log.read_text()
    print("\n".join(f"{name}: {holds}." for name, holds in checks.items()))
    if not all(checks.values()):
        raise SystemExit("A check failed.")


def fill(out, images):
    """Copy the folder's one visit, under other ids, until it has so many images. Their reports are empty files."""
    with transaction(out / LEDGER) as ledger:
        (visit,), members = ledger.visits(), ledger.images()
        thumbnails, (referral,) = ledger.thumbnails(members), ledger.rows_about(REFERRALS, visit.key).values()
        results = [row for image in members for row in ledger.rows_about(RESULTS, image.uid).values()]

        def add_report(name, kind, subject):
            ledger.add_report(report := Report(name, study, study, kind, subject, name, False, False, True), None)
            (out / report.file).touch()

        for number in range(1, images // len(members)):
            key, study, patient = f"v{number}", f"1.5.{number}", f"earlier {number}"
            ledger.add_visit(visit._replace(key=key, study=study, patient=patient))
            who = {"patient_id": patient, "study_uid": study}
            ledger.put_row(REFERRALS, key, referral | who | {"visit_key": key})
            add_report(f"{study}.8", "visit", key)
            add_report(f"{study}.9", "pdf", key)
            for index, (image, row) in enumerate(zip(members, results, strict=True)):
                uid, pixels = f"{study}.{index}", 4 * number + index
                names = dict.fromkeys(("uid", "scan", "report", "content"), uid)
                ledger.add_image(image._replace(study=study, patient=patient, visit=key, pixels=pixels, **names))
                ledger.add_thumbnail(uid, thumbnails[image.scan])
                ledger.put_row(RESULTS, uid, row | who | {"sop_instance_uid": uid})
                add_report(uid, "image", uid)
        ledger.mark_filed()


def last_line(path):
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 2000, 0))
        return file.read().splitlines()[-1].decode()


def growth(sizes=(1000, 100_000), visits=10, bundle=None):
    """What a visit of four synthetic images costs a tiny network's service, by the images that its folder has.

    A visit is either new, or has its right eye after it was answered, so that its row in referrals.csv changes.
    """
    with tempfile.TemporaryDirectory() as name, Hospital(name) as hospital:
        root, pixels, found = Path(name), retina(0, 128), {}
        flags = bundle or tiny_model(root), "--forward", FORWARD, "--wait", 1, "--threshold", 1

        def send(patient, eyes, referral):
            """The seconds from the last image's confirmation to the visit's row."""
            paths = []
            for eye, field in product(eyes, range(2)):
                who = {"PatientID": str(patient), "StudyInstanceUID": f"1.2.{patient}", "ImageLaterality": eye}
                image = ophthalmic(retaken(pixels, patient, eye, field), **who)
                paths.append(save(image, root / "in" / image.SOPInstanceUID))
            assert hospital.send(paths) == paths
            start, table = time.perf_counter(), hospital.out / REFERRALS
            row = re.compile(f"{patient},.*,{referral},")
            until(lambda: table.exists() and row.match(last_line(table)), 600, 0.05)
            return time.perf_counter() - start

        def finish():
            until(lambda: is_idle(hospital.out), 600)

        hospital.start_archive()
        service, patients = hospital.start_service(*flags), count()
        send(next(patients), "LR", "no referral")
        finish()
        service.terminate()
        service.wait()
        first = hospital.out
        for size in sizes:
            fill(out := shutil.copytree(first, root / str(size)), size)
            hospital.out = out
            service = hospital.start_service(*flags)
            send(next(patients), "LR", "no referral")  # The first visit loads fonts and writes both tables whole.
            for kind, parts in {"new": ["LR"], "answered twice": ["L", "R"]}.items():
                finish()
                before, waits = usage(service)[0], []
                for patient in islice(patients, visits):
                    waits += [send(patient, eyes, "retake" if eyes == "L" else "no referral") for eyes in parts]
                finish()
                found[kind, size] = {
                    "CPU seconds a visit": (usage(service)[0] - before) / visits,
                    "median seconds to the table": np.median(waits),
                    "longest": max(waits),
                }
            service.terminate()
            service.wait()
    print(pd.DataFrame(found).T.sort_index().round(2).to_string())


if __name__ == "__main__":
    fire.Fire({"endurance": endurance, "growth": growth})
