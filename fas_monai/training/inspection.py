"""What a run tells of its data before the first step, so that a user can stop it early."""

import logging

import numpy as np

from fas_monai.runs.folder import RunFolder
from fas_monai.runs.leakage import Leakage
from fas_monai.runs.record import RunRecord
from fas_monai.training.contact_sheet import write_contact_sheet
from fas_monai.training.datasets.cohort import Cohort
from fas_monai.training.leakage import find_leakage

logger = logging.getLogger(__name__)


def check_leakage(cohort: Cohort, folder: RunFolder, with_contact_sheet: bool) -> Leakage:
    """The test split is left out, since what this finds may lead the user to change the training."""
    rows = np.union1d(cohort.admitted_rows("train"), cohort.admitted_rows("val"))
    leakage = find_leakage(cohort.manifest, cohort.measurements, rows)
    leakage.contact_sheet = folder.contact_sheet.name if with_contact_sheet else None
    return leakage


def show_data(cohort: Cohort, folder: RunFolder, record: RunRecord) -> None:
    """Log the record's check and write its contact sheet, once the folder has reserved that name."""
    if record.leakage:
        logger.info(record.leakage.summary)
        for caution in record.leakage.cautions:
            logger.warning(caution)
    if record.has_contact_sheet:
        write_contact_sheet(cohort, record, folder.contact_sheet)
        logger.info("To see what the network sees and what was withheld, open %s", folder.contact_sheet)
