"""`fas-monai manifest`: the manifest of a public data set."""

import os
from pathlib import Path
from typing import Annotated

from fas_monai.core.errors import InputError
from fas_monai.core.flags import About, Encoding, Flags
from fas_monai.core.written import WrittenFiles
from fas_monai.tables import public_datasets
from fas_monai.tables.writing import write_csv


class ManifestOptions(Flags):
    modality: Annotated[str | None, About("For FairVision, slo (the default) or oct.")] = None
    overwrite: Annotated[bool, About("Replace a manifest that this command wrote.")] = False
    encoding: Encoding = None


def write_manifest(dataset: str, folder: Path, out: Path, options: ManifestOptions) -> None:
    written = WrittenFiles.of_file(out, "manifest")
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out must name a .csv file, got {out}.")
    if out.exists() and not options.overwrite:
        raise InputError(f"{out} is already there. Pass another --out, or --overwrite to replace it.")
    if written.foreign([out.name]):
        raise InputError(f"{out} is not a manifest that this command wrote, so it stays. Pass another --out.")
    if dataset.lower() == "fairvision":
        rows = public_datasets.fairvision(folder, (options.modality or "slo").lower(), options.encoding)
    elif dataset.lower() != "odir":
        raise InputError(f"The data set must be odir or fairvision, got {dataset!r}.")
    elif options.modality:
        raise InputError("--modality is for fairvision: ODIR-5K has colour photographs only.")
    else:
        rows = public_datasets.odir(folder, options.encoding)
    images = [Path(os.path.relpath(image, out.parent)).as_posix() for image in rows["image"]]
    with written.replacing([out.name]) as scratch:
        write_csv(rows.assign(image=images), scratch[out.name])
    print(f"Wrote {len(rows):,} rows, {rows['label'].sum():,} of them positive, to {out}")
