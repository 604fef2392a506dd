"""The manifest of some of a study's runs: checked, stamped, and split once for all of them."""

from dataclasses import replace
from functools import reduce
from pathlib import Path

from fas_monai.data.manifest import Layout, Manifest
from fas_monai.data.split import split_by_patient
from fas_monai.files import digest, stamp
from fas_monai.stats.groups import fold
from fas_monai.tables.attributes import cross, read_attribute
from fas_monai.tables.writing import write_csv


class StudyData:
    """`path` is the manifest for the runs. `stamp` changes with the table or with any image."""

    def __init__(
        self, path: Path, root: Path | None, layout: Layout, split_seed: int, encoding: str | None, out: Path
    ) -> None:
        table, self.root = layout.read(path, encoding), root or path.parent
        manifest = Manifest(table, replace(layout, attribute=()), self.root)
        attributes = [read_attribute(table, spec, layout.unknown, manifest.problems) for spec in layout.attribute]
        self.groups = {spec: attribute.names for spec, attribute in zip(layout.attribute, attributes, strict=True)}
        for spec, names in self.groups.items():
            if len(names) < 2:
                manifest.problems.add(-1, f"'{spec}' needs two known groups or more")
        stamps = [stamp(image) for image in manifest.paths]
        for place in (place for place, found in enumerate(stamps) if not found):
            manifest.add_image_problem(place, "there is no such file")
        manifest.problems.raise_any()
        self._rows, self._is_new = table.frame, manifest.split is None
        if self._is_new:
            strata = reduce(cross, attributes).codes
            self._rows = table.frame.assign(
                split=split_by_patient(manifest.people(), manifest.labels, strata, split_seed)
            )
        self.stamp = digest((self._rows.to_csv(), stamps))[:12]
        self.path = out / "splits" / f"{self.stamp}.csv" if self._is_new else path
        self.encoding = None if self._is_new else encoding

    def has_group(self, attribute: str, group: str) -> bool:
        return fold(group) in map(fold, self.groups[attribute])

    def save_split(self) -> None:
        if self._is_new:
            write_csv(self._rows, self.path)
