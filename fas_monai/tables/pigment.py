"""The columns by which a cohort without demographics can be audited: each image's pigment score, and its thirds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fas_monai.tables.cells import folded
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.reading import Table

PIGMENT, THIRD = "pigment", "pigment_third"
_THIRDS = np.array(["1 (least)", "2", "3 (most)", ""])
_JUST_NOTICEABLE = 2.3  # in CIELAB. Images of one colour, such as phantoms, differ by their rounding alone.
PIGMENT_NOTE = (
    f"'{THIRD}' divides the patients into thirds by the colour of the fundus, within each site if the manifest has a "
    "column 'site'. It is a property of the image, which the camera and a cataract move too, and no ethnicity."
)


def thirds(scores: pd.Series, patients: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """Each row's third among the patients of its site, by its patient's mean score. Ties share a third."""
    means = scores.groupby([sites, patients]).mean()
    of_site = means.groupby(level=0)
    third = (3 * (of_site.rank() - 0.5) // of_site.transform("count")).fillna(-1).astype(int)
    return _THIRDS[third.reindex(pd.MultiIndex.from_arrays([sites, patients]))]


def add_pigment(manifest: Manifest, scores: Sequence[float]) -> None:
    """`scores` has one for each row, which is NaN for an image without one. A table's own columns are kept."""
    table = manifest.table
    pigment = pd.Series(scores, table.frame.index, float)
    if table.find(PIGMENT) or table.find(THIRD) or not pigment.max() - pigment.min() > _JUST_NOTICEABLE:
        return
    sites = folded(table.column("site")).to_numpy() if table.find("site") else np.zeros(len(scores))
    columns = {
        PIGMENT: pigment.map("{:.1f}".format, na_action="ignore").fillna(""),
        THIRD: thirds(pigment, manifest.people(), sites),
    }
    manifest.table = Table(table.frame.assign(**columns), table.source, [*table.header, *columns])


def with_thirds(attributes: Sequence[str], table: Table) -> list[str]:
    """What a run's report audits: the run's attributes, and the thirds if its table has them."""
    return [*attributes, *filter(None, [table.find(THIRD)])]
