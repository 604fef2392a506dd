"""Whatever happens to the service, each confirmed image has its row and the archive's last word is the ledger's.

The parts of the service take their steps when Hypothesis says, with the archive on loopback and synthetic images.
"""

import copy
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from dicom_files import save
from hospital import cited, predecessors
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from test_referrals import clinic  # noqa: F401 - It skips without MONAI Deploy.

from fas_monai.deploy.folder import Deployment
from fas_monai.deploy.ledger import transaction
from fas_monai.deploy.serve import forwarder, worker
from fas_monai.deploy.serve.inbox import Inbox
from fas_monai.deploy.serve.options import ServeOptions
from tests.clinic import Archive, photograph, recommendation, table

PATIENTS, EYES = st.integers(1, 3), st.sampled_from("LR")


class Clinic(RuleBasedStateMachine):
    """`sent` has what each image was last said to be. All of a patient's studies are of one day and device."""

    def __init__(self, model, negative, positive):
        super().__init__()
        self.root, self.model, self.pixels = Path(tempfile.mkdtemp()), model, (negative, positive)
        self.out, self.archive, self.sent, self.stale, self.refusals = self.root / "out", Archive(), {}, [], 0
        self.archive.status, self.models = self.receive, 1
        self.restart()

    def receive(self, report):
        if (self.out / "superseded" / f"{report.SOPInstanceUID}.dcm").exists():
            self.stale.append(report)
        self.refusals -= (is_refused := self.refusals > 0 and report.SeriesNumber != 9000)
        return 0xA700 * is_refused

    def send(self, name, **facts):
        self.sent[name] = now = self.sent.get(name, {}) | facts
        study = {"StudyInstanceUID": f"1.2.{now['patient']}.{now['study']}"}
        image = photograph(self.pixels[now["is_ill"]], now["patient"], now["eye"], name, **study)
        now["uid"] = image.SOPInstanceUID
        self.inbox.add(save(image, self.root / "sent").read_bytes(), image.PatientID, image.SOPInstanceUID)

    @initialize()
    def a_first_visit(self):
        for eye in "LR":
            self.arrive(1, eye, 0, False, True)

    @rule(patient=PATIENTS, eye=EYES, study=st.integers(0, 1), is_ill=st.booleans(), is_scored=st.booleans())
    def arrive(self, patient, eye, study, is_ill, is_scored):
        self.send(str(len(self.sent)), patient=patient, eye=eye, study=study, is_ill=is_ill)
        if is_scored:
            self.work()

    @precondition(lambda self: self.sent)
    @rule(number=st.integers(0, 9), change=st.fixed_dictionaries({}, optional={"patient": PATIENTS, "eye": EYES}))
    def resend_or_correct(self, number, change):
        self.send(str(number % len(self.sent)), **change)

    @rule(old=PATIENTS, new=PATIENTS)
    def correct_a_whole_visit(self, old, new):
        for name in [name for name, facts in self.sent.items() if facts["patient"] == old]:
            self.send(name, patient=new)

    @rule(answers=st.booleans())
    def score(self, answers):
        self.worker.step() if answers else self.worker._score_next()

    @rule()
    def work(self):
        while self.worker.step():
            pass
        self.forward()

    @rule()
    def forward(self):
        with suppress(ConnectionError):
            self.forwarder.step(threading.Event())

    @rule(is_up=st.booleans())
    def outage(self, is_up):
        self.archive.start() if is_up else self.archive.stop()

    @rule(count=st.integers(1, 3))
    def refuse(self, count):
        self.refusals = count

    @rule()
    def restart(self):
        deployment, address = Deployment(self.out, self.model), ServeOptions(forward=self.archive.address).forward
        (self.out / "incoming").mkdir(exist_ok=True)
        self.inbox = Inbox(self.out / "incoming", 999)
        self.worker = worker.Worker(deployment, self.inbox, 0)
        self.forwarder = forwarder.Forwarder(self.out, self.inbox, address, "SERVICE", None)

    @rule()
    def change_model(self):
        self.model, self.models = copy.copy(self.model), self.models + 1
        self.model.version = f"{self.models}.0.0"
        self.restart()

    def expected(self, patient):
        images = [facts for facts in self.sent.values() if facts["patient"] == patient]
        if any(image["is_ill"] for image in images):
            return {"refer"}
        is_whole = {image["eye"] for image in images} == {"L", "R"}
        return {"no referral", *["retake"] * (self.models > 1)} if is_whole else {"retake"}

    def check(self):
        results, referrals = table(self.out / "results.csv"), table(self.out / "referrals.csv")
        last = results.drop_duplicates("sop_instance_uid", keep="last").set_index("sop_instance_uid")
        owners = {facts["uid"]: f"SECRET{facts['patient']}" for facts in self.sent.values()}
        assert last["patient_id"].to_dict() == owners and (last["status"] == "ok").all()
        assert all(last["eye"][facts["uid"]][0].upper() == facts["eye"] for facts in self.sent.values())
        standing = referrals[referrals["referral"] != "withdrawn"]
        assert sorted(standing["patient_id"]) == sorted(set(owners.values()))
        assert all(row.referral in self.expected(int(row.patient_id[-1])) for row in standing.itertuples())
        with transaction(self.out / "deploy.sqlite") as ledger:
            answers = {(visit.patient, visit.study): visit.referral for visit in ledger.visits() if visit.number}
        assert answers == referrals.set_index(["patient_id", "study_uid"])["referral"].to_dict()
        for series in (9001, 9002):
            reports = {
                (one.PatientID, one.StudyInstanceUID): one for one in self.archive.stored if one.SeriesNumber == series
            }
            said = {visit: recommendation(report) for visit, report in reports.items()}
            assert said == {
                visit: answer for visit, answer in answers.items() if answer != "withdrawn" or visit in said
            }
        replaced = set().union(*map(predecessors, self.archive.stored))
        holding = [one for one in self.archive.stored if one.SOPInstanceUID not in replaced]
        for series in (9000, 9001):
            of_images = [(uid, one.PatientID) for one in holding if one.SeriesNumber == series for uid in cited(one)]
            assert sorted(of_images) == sorted(owners.items())
        assert not self.stale and not list((self.out / "incoming").glob("[0-9]*"))

    def teardown(self):
        try:
            self.archive.start()
            self.refusals = 0
            self.work()
            while self.forwarder.step(threading.Event()):
                pass
            if self.sent:
                self.check()
        finally:
            self.archive.stop()
            shutil.rmtree(self.root)


@pytest.mark.parametrize("examples", [3, pytest.param(60, marks=pytest.mark.slow)])
def test_the_archives_last_word_is_the_ledgers(examples, clinic, monkeypatch):  # noqa: F811
    monkeypatch.setattr(forwarder, "_PAUSE_AFTER_REFUSAL", 0)
    monkeypatch.setattr(worker, "_PAUSE_OF_TABLES", 0)
    limits = settings(max_examples=examples, stateful_step_count=20, suppress_health_check=list(HealthCheck))
    run_state_machine_as_test(lambda: Clinic(*clinic), settings=limits)
