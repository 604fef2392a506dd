"""The manifest of some of a study's runs: checked, stamped, and split once for all of them."""

from collections import Counter
from dataclasses import replace
from functools import reduce
from pathlib import Path

from fas_monai.data.manifest import Layout, Manifest
from fas_monai.data.split import split_by_patient
from fas_monai.files import digest, sha256, stamp
from fas_monai.tables.attributes import cross, group_key, read_attribute
from fas_monai.tables.writing import write_csv


def _contents(stamps: list[list[tuple[str, int, int]]]) -> list[str]:
    """A key that the copies of an image share. Only files of equal size are read."""
    sizes = [tuple(size for *_, size in files) for files in stamps]
    times = Counter(sizes)
    return [
        "".join(sha256(Path(name)) for name, *_ in files if Path(name).is_file()) if times[size] > 1 else ""
        for files, size in zip(stamps, sizes, strict=True)
    ]


class StudyData:
    """`changes` are the flags that lead the runs to it. `stamp` changes with the table or with any image."""

    def __init__(
        self, path: Path, root: Path | None, layout: Layout, split_seed: int, encoding: str | None, out: Path
    ) -> None:
        table, self.root = layout.read(path, encoding), root or path.parent
        manifest = Manifest(table, replace(layout, attribute=()), self.root)
        table, problems = manifest.table, manifest.problems
        attributes = [read_attribute(table, spec, layout.unknown, problems, layout.known) for spec in layout.attribute]
        self.notes = [*manifest.reading, *manifest.notes, *(remark for own in attributes for remark in own.remarks)]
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
            split = split_by_patient(manifest.people(), manifest.strata, strata, split_seed, _contents(stamps))
            self._rows = table.frame.assign(split=split)
        self.stamp = digest((self._rows.to_csv(), stamps))[:12]
        self.path = out / "splits" / f"{self.stamp}.csv" if self._is_new else path
        self.changes: dict[str, str | None] = {"manifest": str(self.path), "dataset_dir": str(self.root)}
        if self._is_new:  # These flags were about the user's file, and the runs read ours.
            given = {"encoding": encoding, "split_column": layout.split_column}
            self.changes |= dict.fromkeys(flag for flag, value in given.items() if value)

    def has_group(self, attribute: str, group: str) -> bool:
        return group_key(group) in map(group_key, self.groups[attribute])

    def save_split(self) -> None:
        if self._is_new:
            write_csv(self._rows, self.path)
