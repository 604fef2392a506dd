"""`explain` by site with `--by grade`, for a head on frozen features of three fundus sets. See docs/explain.md."""

from pathlib import Path

import fire
import numpy as np
import pandas as pd

from benchmarks.fundus_features import features
from benchmarks.new_sites import linear_head
from fas_monai.audit.cases import Cases
from fas_monai.images.admission.examination import examine
from fas_monai.images.kinds import kind_named
from fas_monai.stats.groups import encode_groups
from fas_monai.tables.attributes import Attribute
from fas_monai.workflows.explain.evidence import Evidence, ManifestRows
from fas_monai.workflows.explain.options import ExplainOptions
from fas_monai.workflows.explain.report import Explanation


def main(data, cache, out):
    """It gives `explain` what a run would, from cached features. Every test image is scored, gradable or not.

    Args:
        data: the folder with sites.csv.
        cache: a folder for the features.
        out: the folder for the page.
    """
    rows = pd.read_csv(Path(data, "sites.csv"))
    x, label = features(data, rows["image"].tolist(), cache), (rows["grade"] >= 2).to_numpy(np.int8)
    train, val, test = ((rows["split"] == split).to_numpy() for split in ("train", "val", "test"))
    score = linear_head(x[train], label[train]).predict_proba(x)[:, 1].astype(float)
    groups = {name: encode_groups(rows[name]) for name in ("site", "grade", "eye", "sex")}
    columns = {name: Attribute(own.codes, own.names, name) for name, own in groups.items()}
    site, grade = (Attribute(columns[name].codes[test], columns[name].names, name) for name in ("site", "grade"))
    threshold = float(np.quantile(score[val & (label == 0)], 0.9))
    cases = Cases([score[test]], label[test], pd.Categorical(rows["patient"][test]), [site], thresholds=[threshold])
    detail = [
        examine([Path(data, name)], kind_named("fundus")).measurements.measures.get("detail", 0)
        for name in rows["image"][test]
    ]
    case = np.where(test, np.cumsum(test) - 1, -1)
    cohort = ManifestRows(label, pd.factorize(rows["patient"])[0], train, case, columns, np.arange(len(x)), x)
    options = ExplainOptions(score="probability", label="grade", groups="site", title="Three fundus sets")
    explanation = Explanation.of(Evidence(cases, [grade], options.replicates, 0, np.array(detail), cohort), options)
    print(explanation, explanation.adjusted.round(3).to_string(), sep="\n\n")
    print(
        *(f"{row.metric}, {row.cause}: {row.result}. {row.evidence}" for row in explanation.causes.itertuples()),
        sep="\n",
    )
    explanation.save(out)


if __name__ == "__main__":
    fire.Fire(main)
