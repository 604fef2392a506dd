"""Gives an open visit its answer, its reports and its row. A report that no longer holds always gets a successor."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from fas_monai.core.files import digest
from fas_monai.deploy.instances import Instance
from fas_monai.deploy.ledger import Ledger
from fas_monai.deploy.pdf import pdf_report
from fas_monai.deploy.referrals import WITHDRAWN, Eye, VisitAnswer, cells_of, current_answer
from fas_monai.deploy.report import visit_report
from fas_monai.deploy.schema import DeployedModel, Kind, Report, Visit, derived_uid, visit_lineage
from fas_monai.deploy.tables import REFERRALS

logger = logging.getLogger(__name__)

_NO_IMAGE_LEFT = "Its images were corrected, and now belong to another visit. Its earlier answers are withdrawn."
_IDENTIFYING = ("PatientID", "IssuerOfPatientID", "StudyInstanceUID")


def _withdrawal(visit: Visit, model: DeployedModel) -> VisitAnswer:
    eyes = [Eye(side, "missing", None, []) for side in model.sides]
    return VisitAnswer(
        WITHDRAWN, model.for_groups([]), eyes, [], [], [_NO_IMAGE_LEFT], [], header=json.loads(visit.header)
    )


def _report_of(visit: Visit, model: DeployedModel, kind: Kind) -> Report:
    """The report's identifiers. Each answer has a new UID, and a visit's answers by one model share a series."""
    series = model.uid(kind, visit.study, visit.patient, visit.known_by)
    uid = derived_uid(series, visit.number, visit.basis)
    return Report(uid, visit.study, series, kind, visit.key, visit_lineage(visit.key, kind))


def _add_report(ledger: Ledger, report: Report, number: int, answer: VisitAnswer, earlier: Sequence[Report]) -> str:
    """Make and store a report, if need be with only the header's identifying values. Returns why it failed, if so."""
    for header in (answer.header, {name: value for name, value in answer.header.items() if name in _IDENTIFYING}):
        attempt, answer = Instance(""), answer._replace(header=header)
        with attempt.refusing(f"No {'PDF' if report.kind == 'pdf' else 'report'} can be made"):
            content = (
                pdf_report(report, number, answer, ledger.thumbnails(answer.images))
                if report.kind == "pdf"
                else visit_report(report, number, answer, earlier)
            )
        if not attempt.refusal:
            ledger.add_report(report, content)
            return ""
    logger.warning("The visit %s lacks a report. Its note in %s says why.", report.subject, REFERRALS)
    return f"{attempt.refusal}."


def answer_visit(ledger: Ledger, visit: Visit, models: Mapping[str, DeployedModel], folder: Path) -> str | None:
    """Answer an open visit, and store its reports and its row. Returns the referral if the answer is new."""
    images = ledger.images_of(visit.key)
    if not (models[images[-1].model].has_referral if images else visit.number):
        ledger.close_visit(visit)
        return None
    answer = current_answer(ledger, visit, images, models) if images else _withdrawal(visit, models[visit.model])
    notes = [*answer.advice, *answer.notes, *answer.model.notes]
    results = [(image.uid, image.eye, image.report) for image in answer.images]
    basis = digest((results, answer.header, answer.referral, notes))
    if is_new := basis != visit.basis:
        visit = visit._replace(number=visit.number + 1, basis=basis, referral=answer.referral)
    visit = visit._replace(header=json.dumps(answer.header), model=answer.model.key)
    for kind in ("visit", "pdf"):
        report = _report_of(visit, answer.model, kind)
        earlier = [old for old in ledger.lineage(report.lineage) if old.uid != report.uid]
        ledger.supersede(earlier)
        if not images:  # An archive that never got an answer for this patient is told nothing.
            report = report._replace(is_due=any(old.was_offered for old in earlier))
        if (images or earlier) and not ledger.has_file(report.uid, folder):
            notes += filter(None, [_add_report(ledger, report, visit.number, answer, earlier)])
    number, old = next(iter(ledger.rows_about(REFERRALS, visit.key).items()), (None, {}))
    if (cells := cells_of(visit, answer._replace(date=answer.date if images else old["date"]), notes)) != old:
        ledger.put_row(REFERRALS, visit.key, cells, number)
    ledger.close_visit(visit)
    return answer.referral if is_new else None
