"""What a run's network and images add to an explanation: quality, features, the worst errors and a list to regrade."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from fas_monai.audit.cases import read_attributes
from fas_monai.audit.runs import StoredRun
from fas_monai.core.backends import chosen_device
from fas_monai.core.errors import InputError, Problems
from fas_monai.images.thumbnails import data_url, thumbnail
from fas_monai.runs import TrainedModel
from fas_monai.runs.folder import RunFolder
from fas_monai.runs.predictor import Predictor, Reading, Result
from fas_monai.tables.attributes import Attribute, columns_of, read_attribute
from fas_monai.tables.manifest import Manifest
from fas_monai.tables.reading import read_table
from fas_monai.workflows.explain.evidence import Evidence, ManifestRows
from fas_monai.workflows.explain.exhibits import Curator, Picture
from fas_monai.workflows.explain.maps import evidence_map, views_of, views_of_volume
from fas_monai.workflows.explain.options import ExplainOptions
from fas_monai.workflows.explain.report import REGRADE_COLUMNS, Explanation
from fas_monai.workflows.explain.verdict import gravest_first

logger = logging.getLogger(__name__)

_MOST_LEVELS = 12
_MOST_GROUPS_SHOWN = 12


def _other_columns(manifest: Manifest, options: ExplainOptions) -> Iterator[tuple[str, Attribute]]:
    """The spec and attribute of each column that could be a shortcut. A number with many values is cut into thirds."""
    layout, table = manifest.layout, manifest.table
    reserved = [layout.image_column, layout.patient_ids, layout.split_column, *layout.label_column.split(",")]
    for name in (name for name in table.header if name not in reserved):
        spec, numbers = name, pd.to_numeric(table.column(name), errors="coerce")
        if numbers.nunique() > _MOST_LEVELS:
            cuts = numbers.quantile([1 / 3, 2 / 3], "lower").astype(float)  # Without exponents: a + makes a cross.
            texts = (np.format_float_positional(cut, 6, fractional=False, trim="-") for cut in cuts)
            spec = ":".join([name, *dict.fromkeys(texts)])
        with suppress(InputError):  # It holds ids or free text.
            column = read_attribute(table, spec, options.unknown, problems := Problems(table.source), options.known)
            if 2 <= len(column.names) <= _MOST_LEVELS and not problems.found:
                yield spec, column


def _sample(rows: np.ndarray, patient: np.ndarray, groups: Sequence[Attribute], most: int, seed: int) -> np.ndarray:
    """Sample whole patients at random until each group has about `most` images."""
    members, taken, counts = pd.Series(rows).groupby(patient[rows]).agg(list).tolist(), [], Counter[tuple[int, int]]()
    for index in np.random.default_rng(seed).permutation(len(members)):
        keys = [(i, int(group.codes[row])) for i, group in enumerate(groups) for row in members[index]]
        if any(counts[key] < most for key in keys if key[1] >= 0):
            counts.update(keys)
            taken += members[index]
    return np.array(taken, int)


class _Run:
    """A run with its network and images. `rows` has each of the evidence's cases as a row of the run's manifest."""

    def __init__(self, folder: Path, evidence: Evidence, table_rows: np.ndarray, options: ExplainOptions) -> None:
        self.trained, self.evidence, self.options = TrainedModel(folder), evidence, options
        self.manifest = manifest = self.trained.manifest()
        if options.dataset_dir:
            self.manifest = manifest = Manifest(manifest.table, manifest.layout, options.dataset_dir, stored=True)
        column = manifest.layout.image_column
        self.names = manifest.table.column(column).to_numpy()
        self.folder = RunFolder(folder)
        tested = read_table(self.folder.predictions, [column])
        self.rows = pd.Index(self.names).get_indexer(tested.column(column).to_numpy()[table_rows])
        is_pooled = self.folder.has_folds
        self.folds = tested.column("fold").to_numpy(int)[table_rows] if is_pooled else np.zeros(len(table_rows), int)
        if (self.rows < 0).any():
            raise InputError(f"predictions.csv and split.csv in {folder} name other images: one of them was changed.")
        if lost := [path for path in (manifest.paths[row] for row in self.rows) if not path.exists()]:
            raise InputError(
                f"{len(lost):,} of the run's test images are not where they were, such as {lost[0]}. Say where their "
                f"paths start with --dataset_dir, or explain {self.folder.predictions} as a table."
            )
        self.images = self.trained.images([[path] for path in manifest.paths], manifest.table)
        self.predictor = self.trained.predictor(chosen_device(options.device))
        self.output = self.trained.task.main_view.output

    def _encode(self, rows: np.ndarray) -> tuple[list[Result], np.ndarray]:
        """Each image's result with its features, and its quality, from one reading of it."""
        read, quality, measure = self.predictor.read, {}, self.trained.kind.quality_measure

        def measured(row: int) -> Reading:
            reading = read(self.images[row])
            quality[row] = (
                reading.examination.measurements.measures.get(measure or "", 0.0) if reading.examination else 0.0
            )
            return reading

        self.predictor.read = measured
        results = self.predictor.predict(rows.tolist(), features=True, title="Reading images")
        self.predictor.read = read
        return results, np.array([quality[row] for row in rows.tolist()])

    def enriched(self) -> tuple[Evidence, list[str]]:
        """The evidence with each case's quality and the cohort, and notes on them."""
        manifest, options, problems = self.manifest, self.options, Problems(self.manifest.table.source)
        groups = read_attributes(manifest.table, options, problems)
        by = [self.evidence.specs[factor.name] for factor in self.evidence.factors]
        for part in (part for spec in by if manifest.table.find(spec) is None for part in spec.split("+")):
            if not any(map(manifest.table.find, columns_of([part.strip()]))):
                raise InputError(f"--by {part} is the model's own output, and so explains no gap. Leave it out.")
        factors = read_attributes(manifest.table, options.model_copy(update={"groups": by}), problems)
        problems.raise_any()
        unasked = dict(_other_columns(manifest, options))
        columns = {column.name: column for column in (*unasked.values(), *factors, *groups)}
        specs = {column.name: spec for spec, column in unasked.items()} | self.evidence.specs
        label, patient = manifest.task.labels(manifest.targets), pd.factorize(manifest.people())[0]
        case = np.full(len(label), -1)
        case[self.rows] = np.arange(len(self.rows))
        trained = (manifest.split == "train") & ~np.isnan(label)
        others = np.flatnonzero((manifest.split != "test") & (case < 0) & ~np.isnan(label))
        rows = np.r_[self.rows, _sample(others, patient, groups, options.training_images, options.seed)]
        results, quality = self._encode(rows)
        measure = self.trained.kind.quality_measure
        evidence = replace(self.evidence, quality=quality[: len(self.rows)] if measure else None, specs=specs)
        notes = [f"Quality is the measure '{measure}' of the admission test."] * bool(measure)
        # An older run scored images that are withheld today, and they are left out here.
        kept = {
            row: result.features
            for row, result in zip(rows.tolist(), results, strict=True)
            if result.features is not None and (case[row] < 0 or evidence.cases.ranked[case[row]])
        }
        if not kept:
            return evidence, [*notes, "The network has no one last linear layer, so no test on features was made."]
        encoded = np.array(list(kept))
        more = f", and {np.count_nonzero(case[encoded] < 0):,} of the {len(others):,} for training and validation"
        notes.append(
            f"The tests on features used {np.sum(case[encoded] >= 0):,} of these images{more * bool(len(others))}."
        )
        notes += ["The features are those of the first fold's model."] * bool(self.folds.any())
        labels, features = np.nan_to_num(label).astype(np.int8), np.stack(list(kept.values()))
        return replace(evidence, cohort=ManifestRows(labels, patient, trained, case, columns, encoded, features)), notes

    def _maps(self, predictor: Predictor, reading: Reading) -> dict[str, str]:
        """There are none if admission withholds the image."""
        if reading.stack:
            return views_of_volume(predictor, reading, self.output)
        if reading.image is None:
            return {}
        return views_of(reading.image.float().numpy(), evidence_map(predictor, reading, self.output))

    def _pictures(self, cases: set[int], mapped: set[int]) -> dict[int, Picture]:
        """Each image as its file has it. All share one scale, so that a dark image looks dark."""
        logger.info("Drawing %d images, and the maps of %d.", len(cases), len(mapped))
        thumbnails, maps = {}, {}
        for fold in {self.folds[case] for case in cases}:  # A map is of the model that made the error.
            model = TrainedModel(self.folder.fold(fold).path) if fold else None
            predictor = model.predictor(self.predictor.device) if model else self.predictor
            predictor.network.requires_grad_(False)
            for case in (case for case in cases if self.folds[case] == fold):
                reading = predictor.read(self.images[self.rows[case]])
                maps[case] = self._maps(predictor, reading) if case in mapped or reading.stack else {}
                if reading.examination and (pixels := reading.examination.pixels) is not None:
                    thumbnails[case] = thumbnail(torch.as_tensor(pixels))
        white, pictures = max((float(pixels.max()) for pixels in thumbnails.values()), default=1.0), {}
        for case, views in maps.items():
            # A volume's first view is the B-scan that its map is of, and takes the place of its thumbnail.
            scan = next(iter(views)) if len(views) > 1 else ""
            image = views.pop(scan) if scan else data_url(thumbnails[case], 0, white) if case in thumbnails else ""
            pictures[case] = Picture(self.names[self.rows[case]], image, scan, views)
        return pictures

    def illustrated(self, explanation: Explanation) -> Explanation:
        """With the images that the causes blame, and each group's worst errors. The groups with a gap come first."""
        curator = Curator(explanation.evidence, str(self.options.finding), self.options.examples)
        diagnoses = gravest_first(explanation.diagnoses)
        pairs = [(diagnosis.question.pair.lower, diagnosis.question.pair.higher) for diagnosis in diagnoses]
        breakdowns = explanation.measured.breakdowns
        groups = [*(group for pair in pairs for group in pair), *(group for b in breakdowns for group in b.groups)]
        shown = list({id(group): group for group in groups}.values())[:_MOST_GROUPS_SHOWN]
        of_attributes = {b.name: [group for group in shown if id(group) in map(id, b.groups)] for b in breakdowns}
        errors = [curator.errors(name, members) for name, members in of_attributes.items() if members]
        exhibits, opening = list(map(curator.of_causes, diagnoses)), None
        if diagnoses:
            opening = next(iter(exhibits[0]), None) or curator.errors(diagnoses[0].question.attribute, pairs[0])
        mapped = {case for exhibit in errors for case in exhibit.cases}
        blamed = {case for of_gap in exhibits for exhibit in of_gap for case in exhibit.cases}
        pictures = self._pictures(mapped | blamed, mapped)
        return replace(explanation, exhibits=exhibits, errors=errors, opening_exhibit=opening, pictures=pictures)

    def regrade(self, explanation: Explanation) -> pd.DataFrame | None:
        """The confident errors of each group whose labels are in doubt, from the most confident."""
        layer, manifest, found = explanation.layer, self.manifest, []
        doubted = dict.fromkeys(
            (diagnosis.question.attribute, diagnosis.question.worse)
            for diagnosis in explanation.diagnoses
            if any(test.cause == "wrong labels" for test in diagnosis.causes)
        )
        if layer is None or not doubted:
            return None
        people, encoded = manifest.people(), layer.cohort.encoded
        for attribute, group in doubted:
            depth = layer.confident_errors(attribute, group) * layer.members(attribute, group)[encoded]
            for index in np.argsort(-depth)[: np.count_nonzero(depth > 0)]:
                row, probability = encoded[index], expit(layer.logits[index])
                split = manifest.split[row]  # type: ignore[index]
                found.append((self.names[row], people[row], attribute, group, layer.label[index], split, probability))
        return pd.DataFrame(found, columns=REGRADE_COLUMNS)


def explain_run(
    stored: StoredRun, evidence: Evidence, table_rows: np.ndarray, options: ExplainOptions, notes: list[str]
) -> Explanation:
    """Explain a run with its images. `table_rows` has each case's row in the run's predictions."""
    run = _Run(stored.folder, evidence, table_rows, options)
    evidence, more = run.enriched()
    explanation = Explanation.of(evidence, options, stored, [*notes, *more])
    explanation = run.illustrated(explanation) if options.examples else explanation
    return replace(explanation, regrade=run.regrade(explanation))
