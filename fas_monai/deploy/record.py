"""`deploy.json`, which gives a folder's format and its latest model."""

import json
from pathlib import Path
from typing import Any

from fas_monai.core.errors import InputError
from fas_monai.core.files import json_text, write_text
from fas_monai.deploy.ledger import LEDGER
from fas_monai.deploy.schema import FORMAT_VERSION, DeployedModel

RECORD = "deploy.json"


def read_record(folder: Path) -> dict[str, Any]:
    """The content of `deploy.json`, or an empty dict if the folder has none."""
    if not (path := folder / RECORD).exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        is_newer = record["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or fas_monai did not write it.") from error
    if is_newer:
        raise InputError(f"{folder} was written by a newer fas_monai. Upgrade this one.")
    if record["format_version"] > 1 and not (folder / LEDGER).exists():
        raise InputError(f"{folder} has lost its {LEDGER}. Restore the folder from a backup, or use another.")
    return record


def write_record(folder: Path, model: DeployedModel) -> None:
    if (record := {"format_version": FORMAT_VERSION} | model._asdict()) != read_record(folder):
        write_text(folder / RECORD, json_text(record))
