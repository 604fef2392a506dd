"""`fas-monai bundle`: a copy of a shipped bundle, for the user to change."""

import filecmp
import shlex
import shutil
from pathlib import Path

from fas_monai.core.files import new_folder
from fas_monai.core.shipped import shipped_bundle


def _has_files_of(source: Path, folder: Path) -> bool:
    names = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    return len(filecmp.cmpfiles(source, folder, names, shallow=False)[0]) == len(names)


def copy_bundle(name: str, out: Path) -> None:
    source = shipped_bundle(name)
    if not _has_files_of(source, out):  # A clone of the repository has them already.
        with new_folder(out) as scratch:
            shutil.copytree(source, scratch, dirs_exist_ok=True)
    print(f"Train it with: python -m monai.bundle run --config_file {shlex.quote(str(out / 'configs/train.json'))}")
