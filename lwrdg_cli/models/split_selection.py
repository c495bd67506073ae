"""Selection of the split under which held-out rows resemble new rows, from the table's values alone."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from lwrdg_cli.engine.arrays import Floats, Ints
from lwrdg_cli.errors import UserError
from lwrdg_cli.models import dependence
from lwrdg_cli.models.dependence import (
    DistanceRule,
    Embedding,
    NoveltyRule,
    RangeRule,
    UnseenGroupRule,
    convert_to_floats,
    is_nominal,
)
from lwrdg_cli.splitters import (
    ContiguousSplitter,
    DuplicateGroupSplitter,
    ForwardSplitter,
    GroupSplitter,
    RandomSplitter,
    SplitMetadata,
    Splitter,
    TimeSeriesSplitter,
    build_splitter,
)

_MIN_DATED_ROWS = 0.9
_MIN_DISTINCT_DATES = 5
_MIN_SORTED_DATES = 0.8  # of the steps; a panel's dates start again with each group
_MIN_SORTED_TARGETS = 0.95

_MIN_GROUPS = 8  # with two or more rows
_MIN_GROUPED_ROWS = 0.5
_MIN_INTRACLASS_CORRELATION = 0.1
_MAX_PROBED_COLUMNS = 4
_MIN_ERROR_RATIO = 1.4
_MIN_ROWS_PER_FEATURE = 5  # with fewer, a linear model overfits, and its residuals hide a dependence
# Groups with a shared residual are subjects, not a factor's levels, if they are many or consecutive.
_MIN_SUBJECTS = 20
_MIN_SUBJECT_ERROR_RATIO = 1.1
_MIN_BALANCE = 0.85  # the effective number of groups, over their number
_MIN_VARIABLE_ERROR_RATIO = 2.5
_COMPARABLE_EFFECT = 0.6  # of the largest logarithm of an error ratio

_MIN_GROUPS_WITH_NEW_ROWS = 3
_MIN_UNSEEN_FRACTION = 0.1
_MIN_UNSEEN_SURPRISE = 4.6  # -log(0.01)
_NEGLIGIBLE_MISMATCH = 0.1  # between logarithms of distances
_MAX_RELATIVE_MISMATCH = 0.85  # of that of the default split


class Novelty(NamedTuple):
    """The rule that identifies the rows for which the selected split holds, and the split for other rows."""

    rule: NoveltyRule
    random_splitter: Splitter


class SplitChoice(NamedTuple):
    """The selected split."""

    splitter: Splitter
    reason: str = ""  # for the user; empty without new rows, unless the probe model decided
    novelty: Novelty | None = None  # None if the split is stated, or holds for all new rows


class Rows(NamedTuple):
    """The inputs of training rows or of new rows, with the time and the group if the user named them."""

    inputs: pd.DataFrame
    time: pd.Series | None = None
    group: pd.Series | None = None


def select_splitter(
    rows: Rows, targets: Floats, seed: int, *, split: str | None = None, new_rows: Rows | None = None
) -> SplitChoice:
    """Select the split for `rows`, whose `targets` have shape [row, target] and NaN for a missing value.

    A stated `split` wins. With `new_rows`, the split puts test rows in the position of those rows. Without
    them, a named group or time wins, then a date, then the groups or the order that a probe model detects.
    """
    selector = _Selector(rows, targets, seed)
    if new_rows is not None and not split:
        return selector.match_new_rows(new_rows)
    split = split or ("group" if rows.group is not None else "time" if rows.time is not None else None)
    return SplitChoice(selector.build_stated_splitter(split)) if split else selector.detect_dependence()


def detect_group_column(inputs: pd.DataFrame, targets: Floats) -> str | None:
    """Return the column whose groups matter much to a probe model, if any."""
    candidate = _Selector(Rows(inputs), targets, seed=0).find_dependence(include_order=False)
    return candidate.column if candidate else None


def detect_time_column(dates: dict[str, pd.Series], targets: Floats) -> pd.Series | None:
    """Return the one of `dates` that is the time of observation, if any; several are an error."""
    return _Selector(Rows(pd.DataFrame(dates)), targets, seed=0).get_date_column()


def wrap_encoded_inputs(inputs: Floats, category_counts: Ints) -> pd.DataFrame:
    """Return an estimator's encoded `inputs` as a table, with the columns named by their indices."""
    table = pd.DataFrame(inputs, columns=map(str, range(inputs.shape[1])), copy=False)
    return table.astype(dict.fromkeys(table.columns[category_counts > 0], "category"))


class _Candidate(NamedTuple):
    column: str | None  # None for the file's order
    group_count: int
    error_ratio: float
    min_error_ratio: float = _MIN_ERROR_RATIO


class _Selector:
    """The evidence of one table. Each statistic is computed only if a decision needs it."""

    def __init__(self, rows: Rows, targets: Floats, seed: int) -> None:
        self.rows = rows
        self.inputs = rows.inputs
        self.raw_targets = targets
        self.seed = seed

    @cached_property
    def targets(self) -> Floats:
        return dependence.standardise_targets(self.raw_targets)

    @cached_property
    def embedding(self) -> Embedding:
        return Embedding.from_table(self.inputs, self.targets)

    @cached_property
    def points(self) -> Floats:
        return self.embedding.transform(self.inputs)

    @cached_property
    def residuals(self) -> Floats:
        return dependence.compute_linear_residuals(self.points, self.targets)

    @cached_property
    def random_splitter(self) -> Splitter:
        duplicate_ids = dependence.find_duplicate_rows(self.inputs, self.raw_targets)
        if duplicate_ids is None:
            return RandomSplitter(len(self.inputs), self.seed)
        return DuplicateGroupSplitter.from_groups(duplicate_ids, self.seed)

    @cached_property
    def dates(self) -> dict[str, pd.Series]:
        return {name: self.inputs[name] for name, dtype in self.inputs.dtypes.items() if dtype.kind == "M"}

    @cached_property
    def date_columns(self) -> list[pd.Series]:
        """The dates that can be the time of observation: the rows are in their order, or depend on it."""
        dates = [
            date
            for date in self.dates.values()
            if date.notna().mean() >= _MIN_DATED_ROWS and date.nunique() >= _MIN_DISTINCT_DATES
        ]
        return (
            [date for date in dates if date.dropna().is_monotonic_increasing]
            or [date for date in dates if dependence.is_sorted(convert_to_floats(date), _MIN_SORTED_DATES)]
            or [
                date
                for date in dates
                if dependence.has_serial_dependence(
                    self.targets[np.argsort(convert_to_floats(date), kind="stable")]
                )
            ]
        )

    def build_stated_splitter(self, split: str) -> Splitter:
        """Build the splitter named `split`, and infer its column if the user named none."""
        time, group = self.rows.time, self.rows.group
        if split == "time" and time is None:
            time = next(iter(self.dates.values())) if len(self.dates) == 1 else self.get_date_column()
        if split == "group" and group is None and self.targets.size:
            candidates = self._probe_groups(min_correlation=0)
            group = self.inputs[_select_finest(candidates).column] if candidates else None
        return build_splitter(split, SplitMetadata(len(self.inputs), time, group), self.seed)

    def detect_dependence(self) -> SplitChoice:
        """Select the split without new rows."""
        if (date := self.get_date_column()) is not None:
            seconds = convert_to_floats(date)
            rule = RangeRule(str(date.name), float(np.nanmin(seconds)), float(np.nanmax(seconds)))
            return SplitChoice(TimeSeriesSplitter.from_times(date), "", Novelty(rule, self.random_splitter))
        if (candidate := self.find_dependence()) is None:
            return SplitChoice(self.random_splitter)
        reason = f"a probe model's error is {candidate.error_ratio:.1f} times that on random folds"
        if candidate.column is not None:
            return self._split_by_group(
                self.inputs[candidate.column], f"for an unseen {candidate.column}, {reason}"
            )
        return SplitChoice(
            ForwardSplitter.from_row_count(len(self.inputs)),
            f"away from the adjacent rows of the file, {reason}",
            Novelty(DistanceRule.from_series(self.embedding, self.points, self.seed), self.random_splitter),
        )

    def match_new_rows(self, new_rows: Rows) -> SplitChoice:
        """Select the split under which the test rows relate to the training rows as `new_rows` do."""
        choice = (
            self._match_named_group(new_rows)
            or self._match_time(new_rows)
            or self._match_unseen_values(new_rows.inputs)
            or self._match_absent_group(new_rows.inputs)
            or self._match_distances(new_rows.inputs)
        )
        if choice:
            return choice
        columns = [self.rows.group, *(self.date_columns if self.rows.time is None else [self.rows.time])]
        if names := [str(column.name) for column in columns if column is not None]:
            reason = f"by {' and '.join(names)}, the new rows lie among the training rows"
        else:
            reason = "" if self.random_splitter.is_independent else "the training rows repeat"
        return SplitChoice(self.random_splitter, reason)

    def get_date_column(self) -> pd.Series | None:
        """Return the time of observation, if any. Raise UserError if several dates can be it."""
        if len(self.date_columns) > 1:
            names = " or ".join(str(column.name) for column in self.date_columns)
            raise UserError(
                f"{names} could be the time at which a row was observed: name it with --time, or give "
                "--split random if the rows are independent (in a config, `time` or `split`; in Python, "
                "pass the column to fit as time=, or time=False for none)"
            )
        return self.date_columns[0] if self.date_columns else None

    def find_dependence(self, include_order: bool = True) -> _Candidate | None:
        """Return the groups, or the file's order, under which the probe model's error is much larger."""
        if not self.targets.size:
            return None
        candidates = self._probe_groups(_MIN_INTRACLASS_CORRELATION)
        if include_order:
            candidates += self._probe_order()
        candidates = [
            candidate for candidate in candidates if candidate.error_ratio > candidate.min_error_ratio
        ]
        return _select_finest(candidates) if candidates else None

    @cached_property
    def _distinct_rows(self) -> Ints:
        return np.sort(np.unique(self.random_splitter.block_ids, return_index=True)[1])

    def _probe_blocks(self, codes: Ints | None) -> dependence.ProbeResult:
        rows = self._distinct_rows
        return dependence.probe_blocks(
            self.points[rows], self.targets[rows], None if codes is None else codes[rows]
        )

    def _probe_order(self) -> list[_Candidate]:
        """Probe segments of the file, unless its order is random or sorted."""
        rows = self._distinct_rows
        targets = self.targets[rows]
        is_sorted_by_target = any(dependence.is_sorted(target, _MIN_SORTED_TARGETS) for target in targets.T)
        if is_sorted_by_target and not dependence.has_slow_features(self.points[rows]):
            return []
        if dependence.has_serial_dependence(self.residuals[rows]):
            ratio, is_conclusive = self._probe_blocks(None)
            return [_Candidate(None, 0, ratio, 1.0 if is_conclusive else _MIN_ERROR_RATIO)]
        if dependence.has_serial_dependence(targets):
            # With independent residuals, the rows are more likely sorted by some inputs than a series.
            is_overfitted = len(rows) < _MIN_ROWS_PER_FEATURE * self.points.shape[1]
            min_ratio = _MIN_ERROR_RATIO if is_overfitted else _MIN_VARIABLE_ERROR_RATIO
            return [_Candidate(None, 0, self._probe_blocks(None).error_ratio, min_ratio)]
        return []

    def _probe_groups(self, min_correlation: float) -> list[_Candidate]:
        """Probe the columns whose groups explain most of the targets, or of a linear model's residuals."""
        screened = []
        for name, codes in self._encode_group_columns(_MIN_GROUPS).items():
            residual_correlation = dependence.compute_intraclass_correlation(codes, self.residuals)
            target_correlation = dependence.compute_intraclass_correlation(codes, self.targets)
            if max(residual_correlation, target_correlation) >= min_correlation and not self._is_quantity(
                name, codes
            ):
                screened.append((residual_correlation, target_correlation, name, codes))
        screened.sort(key=lambda item: item[0] + item[1], reverse=True)
        return [
            _Candidate(
                name,
                int(codes.max()) + 1,
                self._probe_blocks(codes).error_ratio,
                self._get_min_error_ratio(name, codes, correlation),
            )
            for correlation, _, name, codes in screened[:_MAX_PROBED_COLUMNS]
        ]

    def _get_min_error_ratio(self, name: str, codes: Ints, residual_correlation: float) -> float:
        """Return the evidence that a column needs, by whether it resembles an identifier or a variable."""
        have_shared_residual = residual_correlation >= _MIN_INTRACLASS_CORRELATION
        labels = codes[codes >= 0]
        are_consecutive = (np.diff(labels) == 0).mean() > 0.5
        if are_consecutive and have_shared_residual:
            return _MIN_SUBJECT_ERROR_RATIO
        if not is_nominal(self.inputs[name]) and dependence.has_trend(codes, self.targets):
            return _MIN_VARIABLE_ERROR_RATIO
        sizes = np.bincount(labels)
        effective_count = len(labels) ** 2 / (sizes @ sizes)
        if effective_count >= _MIN_SUBJECTS:
            return _MIN_SUBJECT_ERROR_RATIO if have_shared_residual else _MIN_ERROR_RATIO
        # A few subjects have about equal numbers of rows, or consecutive rows. A variable's levels do not.
        is_designed = effective_count >= _MIN_BALANCE * len(sizes) or are_consecutive
        return _MIN_ERROR_RATIO if is_designed else _MIN_VARIABLE_ERROR_RATIO

    def _encode_group_columns(self, min_group_count: int) -> dict[str, Ints]:
        """Return the sorted codes of each nominal or integer column in which enough values repeat."""
        codes_by_name = {}
        for name, column in self.inputs.items():
            if column.dtype.kind == "M" or (
                not is_nominal(column) and (convert_to_floats(column) % 1 > 0).any()
            ):
                continue
            codes = pd.factorize(column, sort=not is_nominal(column))[0]
            sizes = np.bincount(codes[codes >= 0])
            if (sizes > 1).sum() >= min_group_count and sizes[sizes > 1].sum() >= _MIN_GROUPED_ROWS * len(
                codes
            ):
                codes_by_name[name] = codes
        return codes_by_name

    def _is_quantity(self, name: str, codes: Ints) -> bool:
        return not is_nominal(self.inputs[name]) and dependence.has_smooth_effect(codes, self.targets)

    def _split_by_group(self, column: pd.Series, reason: str) -> SplitChoice:
        novelty = Novelty(UnseenGroupRule.from_column(column), self.random_splitter)
        return SplitChoice(GroupSplitter.from_groups(column, self.seed), reason, novelty)

    def _match_named_group(self, new_rows: Rows) -> SplitChoice | None:
        group = self.rows.group
        if group is None or group.nunique() < 2:
            return None
        if new_rows.group is None:
            reason = f"without {group.name}, the new rows count as unseen groups"
        elif (~new_rows.group.isin(group.dropna())).mean() >= 0.5:
            reason = f"by {group.name}, the new rows are of unseen groups"
        else:
            return None
        if group.name in self.inputs:
            return self._split_by_group(group, reason)
        return SplitChoice(GroupSplitter.from_groups(group, self.seed), reason)

    def _match_time(self, new_rows: Rows) -> SplitChoice | None:
        if self.rows.time is not None:
            pairs = [(self.rows.time, new_rows.time)]
        else:
            pairs = [(column, new_rows.inputs[name]) for name, column in self.dates.items()]
        for times, new_times in pairs:
            if times.nunique() < 2:
                continue
            if new_times is not None and new_times.notna().any():
                if choice := _match_range(times, new_times):
                    return choice
            elif self.rows.time is not None or [date.name for date in self.date_columns] == [times.name]:
                reason = f"without {times.name}, the new rows count as later"
                return SplitChoice(TimeSeriesSplitter.from_times(times), reason)
        return None

    def _match_unseen_values(self, new_inputs: pd.DataFrame) -> SplitChoice | None:
        """Split by a column in which the new rows have far more unseen values than a random sample would."""
        codes_by_name = self._encode_group_columns(_MIN_GROUPS_WITH_NEW_ROWS) if self.targets.size else {}
        choices = {}
        for name, codes in codes_by_name.items():
            column, new_column = self.inputs[name], new_inputs[name].dropna()
            unseen_count = (~new_column.isin(column.dropna())).sum()
            if unseen_count < _MIN_UNSEEN_FRACTION * len(new_inputs):
                continue
            # Good and Turing's estimate of the probability of an unseen value.
            probability = ((np.bincount(codes[codes >= 0]) == 1).sum() + 1) / (len(codes) + 1)
            surprise = dependence.compute_surprise(unseen_count, len(new_column), probability)
            if surprise < _MIN_UNSEEN_SURPRISE + np.log(len(codes_by_name)):
                continue
            choice = self._split_by_group(column, f"by {name}, the new rows are of unseen groups")
            if self._is_quantity(name, codes):
                choice = _match_range(column, new_column) or choice
            choices[name] = (unseen_count, choice)
        if not choices:
            return None
        max_count = max(count for count, _ in choices.values())
        best = [choice for count, choice in choices.values() if count >= 0.9 * max_count][
            :_MAX_PROBED_COLUMNS
        ]
        if len(best) == 1:
            return best[0]
        new_distances, *distances = self._compute_distances([choice.splitter for choice in best], new_inputs)
        return best[
            np.argmin([dependence.compute_distance_mismatch(new_distances, sample) for sample in distances])
        ]

    def _match_absent_group(self, new_inputs: pd.DataFrame) -> SplitChoice | None:
        absent = [name for name, column in new_inputs.items() if column.isna().all()]
        if absent and (candidate := self.find_dependence(include_order=False)) and candidate.column in absent:
            reason = f"without {candidate.column}, the new rows count as unseen groups"
            return self._split_by_group(self.inputs[candidate.column], reason)
        return None

    def _match_distances(self, new_inputs: pd.DataFrame) -> SplitChoice | None:
        """Select by nearest-neighbour distance matching (kNNDM) among the splits in the file's order.

        The inputs of a series need not show its time, so it is split forward unless the distances object.
        """
        if not self.targets.size:
            return None
        candidate = self.find_dependence()
        is_series = candidate is not None and candidate.column is None
        forward = ForwardSplitter.from_row_count(len(self.inputs))
        default = SplitChoice(forward, "the training rows are a series") if is_series else None
        if is_series and not dependence.has_distant_segments(self.points, self.seed):
            return default
        if not (is_series or dependence.has_serial_dependence(self.points[self._distinct_rows])):
            return None
        splitters = [self.random_splitter, forward, ContiguousSplitter.from_row_count(len(self.inputs))]
        new_distances, *distances = self._compute_distances(splitters, new_inputs)
        mismatches = [dependence.compute_distance_mismatch(new_distances, sample) for sample in distances]
        default_mismatch = mismatches[1 if is_series else 0]
        if (
            default_mismatch < _NEGLIGIBLE_MISMATCH
            or min(mismatches) > _MAX_RELATIVE_MISMATCH * default_mismatch
        ):
            return default
        splitter = splitters[np.argmin(mismatches)]
        # A few new rows can be distant by chance, so they need the support of the probe model.
        is_supported = candidate or dependence.is_stochastically_greater(new_distances, distances[0])
        if splitter is self.random_splitter or not is_supported:
            return None
        return SplitChoice(
            splitter, "the new rows are as far from the training rows as another part of the file is"
        )

    def _compute_distances(self, splitters: list[Splitter], new_inputs: pd.DataFrame) -> list[Floats]:
        """Return the nearest-neighbour distances of the new rows, then of each splitter's test rows."""
        new_inputs = new_inputs.iloc[dependence.sample_evenly(np.arange(len(new_inputs)))].dropna(
            axis=1, how="all"
        )
        embedding = Embedding.from_table(self.inputs[new_inputs.columns], self.targets)
        points = embedding.transform(self.inputs)
        new_distances = dependence.compute_nearest_distances(embedding.transform(new_inputs), points)
        return [
            new_distances,
            *(dependence.compute_fold_distances(points, splitter) for splitter in splitters),
        ]


def _select_finest(candidates: list[_Candidate]) -> _Candidate:
    """Return the candidate with the most groups, of those whose effect is comparable to the largest.

    Pupils are nested in schools, and a new pupil is the more likely new row. The file's order comes last.
    """
    max_ratio = max(candidate.error_ratio for candidate in candidates)
    min_ratio = min(max_ratio**_COMPARABLE_EFFECT, max_ratio)
    comparable = [candidate for candidate in candidates if candidate.error_ratio >= min_ratio]
    return max(comparable, key=lambda candidate: (candidate.group_count, candidate.error_ratio))


def _match_range(times: pd.Series, new_times: pd.Series) -> SplitChoice | None:
    """Return the split forward or backward in `times`, if most of `new_times` lie beyond that end."""
    if (new_times.dropna() > times.max()).mean() >= 0.5:
        return SplitChoice(TimeSeriesSplitter.from_times(times), f"by {times.name}, the new rows come later")
    if (new_times.dropna() < times.min()).mean() >= 0.5:
        reason = f"by {times.name}, the new rows come earlier, so time is reversed"
        return SplitChoice(TimeSeriesSplitter.from_times(times.rank(ascending=False)), reason)
    return None
