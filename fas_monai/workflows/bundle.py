"""`fas-monai bundle`: a copy of a shipped bundle, for the user to change."""

import shlex
import shutil
from pathlib import Path

from fas_monai.core.files import new_folder
from fas_monai.core.shipped import shipped_bundle


def copy_bundle(name: str, out: Path) -> None:
    source = shipped_bundle(name)
    with new_folder(out) as scratch:
        shutil.copytree(source, scratch, dirs_exist_ok=True)
    print(f"Train it with: python -m monai.bundle run --config_file {shlex.quote(str(out / 'configs/train.json'))}")
