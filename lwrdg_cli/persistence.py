"""Model files: a zip archive of JSON and NumPy arrays, which docs/predict.md specifies.

Loading builds only the classes of `STORED_TYPES`. An object is stored as its attributes, under a type name
that never changes. So renaming a stored attribute, or changing its meaning, breaks users' files: give the
type a `restore` function that converts the old fields. The files in tests/persistence/format_1 check this.
"""

import io
import json
import logging
import math
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lwrdg_cli.engine.arrays import Bools, Floats
from lwrdg_cli.errors import UserError, format_list
from lwrdg_cli.experiment.predict import FittedModel, Predictor
from lwrdg_cli.file_io import check_writable, expand_path, write_atomically
from lwrdg_cli.methods.plugins import get_library_version, is_import_path

FORMAT_NAME = "lwrdg-model"
FORMAT_VERSION = 1
MAX_UNPACKED_BYTES = 4_000_000_000
MAX_JSON_BYTES = 200_000_000  # parsed, it takes several times that memory

_MAX_COMPRESSED_FRACTION = 0.6
_HEADER_MEMBER = "format.json"
_MODEL_MEMBER = "model.json"
_RECORDED_LIBRARIES = ("lwrdg_cli", "numpy", "scipy", "pandas", "sklearn")
_THREAD_FIELDS = ("n_jobs", "thread_count")  # they describe the machine, so loading sets them

_logger = logging.getLogger(__name__)

type Fields = dict[str, Any]


class StoredType(NamedTuple):
    """How the instances of one class are stored."""

    class_path: str  # relative to this package; for a library, its top-level package and the class name
    omitted_fields: tuple[str, ...] = ()  # prediction does not need them, and they are loaded as None
    export: Callable[[Any], Fields] | None = None  # by default, the attributes
    restore: Callable[..., Any] | None = None  # takes the fields as keywords; by default, sets the attributes


class Scaler(NamedTuple):
    """The state of scikit-learn's `StandardScaler`, under its names."""

    mean_: Floats
    scale_: Floats

    def inverse_transform(self, z_scores: Floats) -> Floats:
        """Convert z-scores [row, column] to the original unit."""
        return z_scores * self.scale_ + self.mean_


class TreeEnsemble(NamedTuple):
    """A forest or a histogram booster of scikit-learn, as arrays."""

    forest: Any  # the `Forest` of auto
    missing_goes_right: Bools  # [node]
    intercept: float | None = None  # a booster adds its trees to it; None for a forest, which averages them
    has_log_link: bool = False

    def predict(self, features: Floats) -> Floats:
        """Predict [row, target]."""
        from lwrdg_cli.models.auto.base_learners import add_leaf_values

        forest = self.forest
        if (is_missing := np.isnan(features)).any():
            # NaN exceeds no threshold, and so goes left. Other nodes read a copy in which it exceeds all.
            forest = forest._replace(
                split_inputs=forest.split_inputs + self.missing_goes_right * np.int32(features.shape[1]),
                thresholds=np.minimum(forest.thresholds, np.finfo(np.float64).max),
            )
            features = np.hstack([features, np.where(is_missing, np.inf, features)])
        if self.intercept is None:
            return forest.predict(features)
        sums = np.full((len(features), 1), self.intercept)
        add_leaf_values(forest, np.ascontiguousarray(features), sums)
        return np.exp(sums) if self.has_log_link else sums


class _UnsupportedTypeError(Exception):
    """The model holds an object that cannot be stored as data. The message names its class."""


def _convert_forest(estimator: Any) -> TreeEnsemble:
    from lwrdg_cli.models.auto.base_learners import Forest

    forest = Forest.from_estimator(estimator)
    goes_left = np.concatenate([member.tree_.missing_go_to_left for member in estimator.estimators_])
    return TreeEnsemble(forest, (goes_left == 0) & (forest.split_inputs >= 0))


def _convert_booster(estimator: Any) -> TreeEnsemble:
    """Copy the trees. They have no public attribute, but only saving depends on the private ones."""
    from lwrdg_cli.models.auto.base_learners import Forest

    if estimator.is_categorical_ is not None or not isinstance(estimator.loss, str):
        raise _UnsupportedTypeError(type(estimator).__name__)
    trees = [predictor.nodes for [predictor] in estimator._predictors]
    nodes = np.concatenate(trees)
    is_split = nodes["is_leaf"] == 0
    children = np.column_stack([nodes["left"], nodes["right"]]).astype(np.int32)
    children[~is_split] = np.arange(np.sum(~is_split))[:, None]
    forest = Forest(
        roots=np.cumsum([0, *map(len, trees[:-1])]),
        split_inputs=np.where(is_split, nodes["feature_idx"], -1).astype(np.int32),
        thresholds=nodes["num_threshold"].copy(),
        children=children,
        leaf_values=nodes["value"][~is_split, None],
    )
    return TreeEnsemble(
        forest,
        missing_goes_right=is_split & (nodes["missing_go_to_left"] == 0),
        intercept=estimator._baseline_prediction.item(),
        has_log_link=estimator.loss in ("poisson", "gamma"),
    )


def _export_monomials(monomials: Any) -> Fields:
    return {"degree": monomials.degree, "input_count": monomials.n_features_in_}


def _restore_monomials(degree: int, input_count: int) -> Any:
    from sklearn.preprocessing import PolynomialFeatures

    return PolynomialFeatures(degree, include_bias=False).fit(np.zeros((1, input_count)))


def _export_packed_trees(trees: Any) -> Fields:
    nodes = {name: trees.compact_nodes[name] for name in trees.compact_nodes.dtype.names}
    return {"row_count": trees.row_count, "ranges": trees.ranges, **nodes}


def _restore_packed_trees(row_count: int, ranges: Any, **node_fields: Any) -> Any:
    from lwrdg_cli.engine.global_trees import COMPACT_NODE, _PackedTrees

    nodes = np.zeros(len(node_fields["value"]), COMPACT_NODE)
    for name in COMPACT_NODE.names or ():
        nodes[name] = node_fields[name]
    return _PackedTrees(0, row_count, nodes, ranges)


def _restore_weighter(search: Any, **fields: Any) -> Any:
    from lwrdg_cli.engine.neighbour_weighter import HeomSearch, NeighbourWeighter

    return _build_instance(NeighbourWeighter, fields | {"search": search or HeomSearch(fields["training"])})


def _restore_projection_search(**fields: Any) -> Any:
    from lwrdg_cli.engine.neighbour_search import build_neighbour_index
    from lwrdg_cli.models.neighbours import _ProjectionSearch

    rows = np.ldexp(fields["rows"], -fields["exponent"])
    index = build_neighbour_index(rows, np.full(rows.shape[1], np.inf))
    return _build_instance(_ProjectionSearch, fields | {"index": index, "order": index.order})


# By the type name in the file. A plain string is the `class_path` of a type with the default conversions.
STORED_TYPES: dict[str, StoredType | str] = {
    # The model, and the reading and checking of new rows.
    "model": "experiment.predict.FittedModel",
    "predictor": "experiment.predict.Predictor",
    "validation_scores": "experiment.predict.ValidationScores",
    "calibration": "models.intervals.Calibration",
    "distance_scale": "models.intervals.DistanceScale",
    "schema": "datasets.schema.Schema",
    "column_schema": "datasets.schema.ColumnSchema",
    "date_format": "datasets.date_parser.DateFormat",
    "unseen_group_rule": "models.dependence.UnseenGroupRule",
    "range_rule": "models.dependence.RangeRule",
    "distance_rule": "models.dependence.DistanceRule",
    "embedding": "models.dependence.Embedding",
    # The fit of a user's class.
    "fit_recipe": "experiment.predict.FitRecipe",
    "random_splitter": "splitters.RandomSplitter",
    "contiguous_splitter": "splitters.ContiguousSplitter",
    "forward_splitter": "splitters.ForwardSplitter",
    "time_splitter": "splitters.TimeSeriesSplitter",
    "group_splitter": "splitters.GroupSplitter",
    "partly_labelled_group_splitter": "splitters.PartlyLabelledGroupSplitter",
    "duplicate_group_splitter": "splitters.DuplicateGroupSplitter",
    # Shared by the estimators.
    "target_group": "models.base.TargetGroup",
    "fit_summary": "models.base.FitSummary",
    "table_encoder": "models.encoding.TableEncoder",
    "date_encoder": "models.encoding.DateEncoder",
    "numeric_encoder": "models.encoding.NumericEncoder",
    "fitted_learner": "models.learners.FittedLearner",
    "per_target_model": "models.sklearn_adapter.PerTargetModel",
    # Baselines.
    "training_mean": "models.basics.TrainingMean",
    "least_squares": "models.basics.LeastSquares",
    "polynomial_transformer": "models.learners._PolynomialTransformer",
    "path_regressor": "models.basics.PathRegressor",
    "ridge_learner": "models.learners.RidgeLearner",
    "pls_learner": "models.learners.PlsLearner",
    "linear_model": "models.linear.LinearModel",
    "global_linear_model": "models.learners.GlobalLinearModel",
    "standardised_forest": StoredType("models.basics.StandardisedForest", omitted_fields=("estimator",)),
    "encoded_regressor": StoredType("models.basics.EncodedRegressor", omitted_fields=("estimator",)),
    "tuned_boosting": StoredType("models.basics.TunedBoosting", omitted_fields=("estimator",)),
    "support_vector_regressor": "models.svr.SupportVectorRegressor",
    "kernel_expansion": "models.svr.KernelExpansion",
    "validated_model": "models.sklearn_adapter._ValidatedModel",
    "tree_ensemble": "persistence.TreeEnsemble",
    "scaler": "persistence.Scaler",
    "monomials": StoredType("sklearn.PolynomialFeatures", (), _export_monomials, _restore_monomials),
    # Global bagged trees.
    "single_target": "models.multi_target.SingleTarget",
    "stacked_single_target": "models.multi_target.StackedSingleTarget",
    "regressor_chains": "models.multi_target.EnsembleOfRegressorChains",
    "random_linear_combinations": "models.multi_target.RandomLinearCombinations",
    "stacking_model": "models.multi_target.StackingModel",
    "bagged_trees_learner": "models.multi_target.BaggedTreesLearner",
    "bagged_trees_model": "models.multi_target._ForestModel",
    "bagged_trees": "engine.global_trees.Forest",
    "tree_nodes": StoredType(
        "engine.global_trees._PackedTrees", export=_export_packed_trees, restore=_restore_packed_trees
    ),
    "target_plan": "engine.target_plan.TargetPlan",
    "target_step": "engine.target_plan.TargetModel",
    # Local methods.
    "local_regressor": "models.local.LWRDGRegressor",
    "local_models": "models.local.LocalModels",
    "neighbour_weighter": StoredType(
        "engine.neighbour_weighter.NeighbourWeighter", restore=_restore_weighter
    ),
    "weighted_heom_search": "models.neighbours._WeightedHeomSearch",
    "projection_search": StoredType(
        "models.neighbours._ProjectionSearch", ("index", "order"), restore=_restore_projection_search
    ),
    "forest_search": "models.neighbours._ForestSearch",
    "metric_embedding": "models.neighbours._Embedding",
    "range_scaling": "engine.heom.Scaling",
    "training_set": "engine.arrays.TrainingSet",
    "candidate": "models.local.Candidate",
    "weighting": "engine.weighting.Weighting",
    "strategy": "engine.target_plan.MultiTargetStrategy",
    "polynomial_learner": "models.learners.PolynomialLearner",
    # auto.
    "auto_regressor": "models.auto.estimator.AutoRegressor",
    "input_preprocessor": "models.auto.estimator.InputPreprocessor",
    "ensemble": "models.auto.stacking.Ensemble",
    "novelty_detector": "models.auto.stacking.NoveltyDetector",
    "averaged_model": "models.auto.problem.AveragedModel",
    "block_model": "models.auto.problem.BlockModel",
    "category_effects": "models.auto.transformers.CategoryEffects",
    "transformed_model": "models.auto.base_learners.TransformedModel",
    "forest": "models.auto.base_learners.Forest",
    "boosting_model": "models.auto.boosting.BoostingModel",
    "booster": "models.auto.boosting.Booster",
    "oblivious_trees": "models.auto.boosting.ObliviousTrees",
    "partitioned_model": "models.auto.gaussian_process.PartitionedModel",
    "posterior_mean": "models.auto.gaussian_process.PosteriorMean",
    "region": "models.auto.gaussian_process.Region",
    "standardiser": "models.auto.transformers.Standardiser",
    "rank_transformer": "models.auto.transformers.RankTransformer",
    "rank_table": "models.auto.transformers.RankTable",
    "pca_whitener": "models.auto.transformers.PcaWhitener",
    "column_selector": "models.auto.transformers.ColumnSelector",
    "period_discretiser": "models.auto.transformers.PeriodDiscretiser",
    # local-auto, and auto on a spectrum.
    "local_auto_regressor": "models.auto.estimator.LocalAutoRegressor",
    "kriging_model": "models.auto.local_learners.KrigingModel",
    "kernel_hyperparameters": "models.auto.kernels.KernelHyperparameters",
    "trend": "models.auto.local_learners.Trend",
    "local_forest_model": "models.auto.local_learners.ForestModel",
    "forest_index": "models.auto.local_search.ForestIndex",
    "spectrum": "models.auto.spectra.Spectrum",
    "spectrum_preprocessing": "models.auto.spectra.Preprocessing",
    "spectrum_projector": "models.auto.spectra.SpectrumProjector",
    # Values that JSON lacks.
    "labels": StoredType(
        "pandas.Index", (), lambda index: {"labels": index.tolist()}, lambda labels: pd.Index(labels)
    ),
    "categorical": StoredType(
        "pandas.Categorical",
        export=lambda values: {"codes": values.codes, "categories": values.categories},
        restore=pd.Categorical.from_codes,
    ),
    "table": StoredType(
        "pandas.DataFrame",
        export=lambda table: {"columns": {name: column.values for name, column in table.items()}},
        restore=lambda columns: pd.DataFrame(columns),
    ),
}
# Objects that are replaced by other values when saving.
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "engine.neighbour_weighter.HeomSearch": lambda search: None,  # the training rows determine it
    "sklearn.StandardScaler": lambda scaler: Scaler(scaler.mean_, scaler.scale_),
    "sklearn.RandomForestRegressor": _convert_forest,
    "sklearn.ExtraTreesRegressor": _convert_forest,
    "sklearn.HistGradientBoostingRegressor": _convert_booster,
}
_TYPES = {name: StoredType(spec) if isinstance(spec, str) else spec for name, spec in STORED_TYPES.items()}
_TYPE_NAMES = {spec.class_path: name for name, spec in _TYPES.items()}


def save_model(model: FittedModel, path: Path | str) -> None:
    """Write a model to one file, atomically.

    Parameters
    ----------
    model : FittedModel
        The result of `fit_model` or `load_model`.
    path : path-like
        A new file, or a model file to replace.

    Raises
    ------
    ValueError
        If `path` is a file that is no model, or the model exceeds the size limit.
    """
    if not isinstance(model, FittedModel):
        raise UserError(f"model has type {type(model).__name__}; give the result of fit_model or load_model")
    path = expand_path(path)
    check_model_path(path)
    try:
        members = _encode_members(_map_predictors(model, lambda predictor: replace(predictor, recipe=None)))
    except _UnsupportedTypeError as error:
        members = _encode_recipes(model, str(error))
    _check_sizes(path, {name: len(content) for name, content in members.items()})
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            # Decompression would take most of the loading time, for floats that hardly shrink.
            is_compressible = len(zlib.compress(content, 1)) < _MAX_COMPRESSED_FRACTION * len(content)
            compression = zipfile.ZIP_DEFLATED if is_compressible else zipfile.ZIP_STORED
            # A `ZipInfo` has a fixed timestamp, so that equal models give equal files.
            archive.writestr(zipfile.ZipInfo(name), content, compression, compresslevel=1)
    write_atomically(path, buffer.getvalue())


def load_model(
    path: Path | str, *, allow_imports: Collection[str] = (), n_jobs: int | None = None
) -> FittedModel:
    """Read a model file. No code in it is run.

    Parameters
    ----------
    path : path-like
        A file that `save_model` or ``lwrdg fit`` wrote.
    allow_imports : list of str, default=()
        The import paths that the file may name. A model of your own class needs its path here, and is
        fitted again on the training rows in the file.
    n_jobs : int, default=None
        The number of threads; None for all cores.

    Returns
    -------
    model : FittedModel
        It predicts what the saved model did.

    Raises
    ------
    ValueError
        If the file is no model, is corrupt, has a newer format, exceeds the size limit, or needs an import
        that is not allowed.
    """
    from lwrdg_cli.models.base import resolve_thread_count

    path = expand_path(path)
    n_jobs = resolve_thread_count(n_jobs)
    allowed_paths = {allow_imports} if isinstance(allow_imports, str) else set(allow_imports)
    with _open_archive(path) as (archive, header):
        if header["version"] > FORMAT_VERSION:
            raise UserError(
                f"{path}: the model has format version {header['version']}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade lwrdg"
            )
        _check_sizes(path, {info.filename: info.file_size for info in archive.infolist()})
        model = _decode_model(path, archive, n_jobs)
        recipes = [predictor.recipe for predictor in model.predictors if predictor.recipe]
        import_paths = {name for recipe in recipes for name in _iter_import_paths(recipe.method)}
    if refused_paths := sorted(import_paths - allowed_paths):
        raise UserError(
            f"{path}: the model must import and run {format_list(refused_paths)}; if you trust that code, "
            f"give --allow-import {','.join(refused_paths)} (in Python, allow_imports={refused_paths})"
        )
    return _map_predictors(model, lambda predictor: predictor.refit_estimator(n_jobs)) if recipes else model


def check_model_path(path: Path) -> None:
    """Raise UserError unless a model can be written to `path` without replacing anything but a model."""
    if path.exists():
        try:
            with _open_archive(path):
                pass
        except UserError:
            raise UserError(f"{path} exists and is not a model file, so it is kept; choose another") from None
    check_writable(path.parent)


@contextmanager
def _open_archive(path: Path) -> Iterator[tuple[zipfile.ZipFile, Fields]]:
    """Yield a model file's archive and header. Convert any error in reading it to a UserError."""
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file; give a file that `lwrdg fit` wrote")
    with path.open("rb") as file:
        # The header is the first member, so its name identifies a truncated model file too.
        is_model = _HEADER_MEMBER.encode() in file.read(100)
        try:
            with zipfile.ZipFile(file) as archive, archive.open(_HEADER_MEMBER) as header_file:
                header = json.loads(header_file.read(100_000))
                if not (is_model := header.get("format") == FORMAT_NAME):
                    raise ValueError(header)
                yield archive, header
        except UserError:
            raise
        except Exception as error:  # each parser and each stored class raises its own types
            if not is_model:
                raise UserError(f"{path} is not a model file; give a file that `lwrdg fit` wrote") from error
            raise UserError(
                f"{path}: the model file is truncated or corrupt ({type(error).__name__}: "
                f"{' '.join(str(error).split())[:200]}); copy it again, or fit the model again"
            ) from error


def _check_sizes(path: Path, member_sizes: dict[str, int]) -> None:
    """Raise UserError if the members of the archive at `path` exceed a limit."""
    for byte_count, unit, limit in [
        (sum(member_sizes.values()), "bytes", MAX_UNPACKED_BYTES),
        (member_sizes[_MODEL_MEMBER], "bytes of JSON", MAX_JSON_BYTES),
    ]:
        if byte_count > limit:
            raise UserError(
                f"{path}: the model unpacks to {byte_count:,} {unit}, and the limit is {limit:,}; "
                "fit it with fewer rows or trees, or with another method"
            )


def _map_predictors(model: FittedModel, function: Callable[[Predictor], Predictor]) -> FittedModel:
    novel_predictor = model.novel_predictor and function(model.novel_predictor)
    return replace(model, predictor=function(model.predictor), novel_predictor=novel_predictor)


def _iter_import_paths(value: Any) -> Iterator[str]:
    """Yield each string in a method's keys that has the form of an import path, at any depth."""
    from lwrdg_cli.methods.registry import REGRESSOR_REGISTRY

    if isinstance(value, str):
        if is_import_path(value.replace(":", ".")) and value not in REGRESSOR_REGISTRY:
            yield value
    elif isinstance(value, Iterable):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_import_paths(item)


def _encode_recipes(model: FittedModel, class_name: str) -> dict[str, bytes]:
    """Encode `model` with its training rows in place of the estimators, which hold a `class_name`."""
    try:
        members = _encode_members(_map_predictors(model, Predictor.drop_estimator))
    except _UnsupportedTypeError as error:
        raise UserError(
            f"cannot save a parameter of type {error}; give numbers, text, lists or an import path"
        ) from None
    import_paths = ",".join(sorted(set(_iter_import_paths(model.method))))
    _logger.warning(
        "%s cannot be stored as data, so the file holds the training rows, and loading refits the model%s",
        class_name,
        f"; that needs --allow-import {import_paths}" if import_paths else "",
    )
    return members


def _encode_members(model: FittedModel) -> dict[str, bytes]:
    """Return the content of each member of the archive, by its name."""
    encoder = _Encoder()
    libraries = {name: get_library_version(name) for name in _RECORDED_LIBRARIES}
    header = {"format": FORMAT_NAME, "version": FORMAT_VERSION, "written_with": libraries}
    members = {
        _HEADER_MEMBER: json.dumps(header, indent=1).encode(),
        _MODEL_MEMBER: json.dumps(encoder.encode_value(model), allow_nan=False).encode(),
    }
    for dtype_name, arrays in encoder.flat_arrays.items():
        buffer = io.BytesIO()
        np.save(buffer, np.concatenate(arrays), allow_pickle=False)
        members[f"{dtype_name}.npy"] = buffer.getvalue()
    return members


class _Encoder:
    """Converts objects to JSON values, and collects their arrays.

    Arrays of one dtype share a member: a model has thousands, and each member's header takes time to parse.
    """

    def __init__(self) -> None:
        self.flat_arrays: dict[str, list[np.ndarray]] = defaultdict(list)
        self._sizes: Counter[str] = Counter()
        self._references: dict[int, tuple[np.ndarray, Fields]] = {}  # holds each array, so its id is unique

    def encode_value(self, value: Any) -> Any:
        """Return `value` as JSON data. Raise `_UnsupportedTypeError` for a class that is not stored."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) is list:
            return [self.encode_value(item) for item in value]
        if type(value) is tuple:
            return {"$tuple": self.encode_value(list(value))}
        if type(value) is dict:
            return {"$dict": [self.encode_value(list(item)) for item in value.items()]}
        if type(value) is np.ndarray:
            return self._encode_array(value)
        return self._encode_instance(value)

    def _encode_array(self, array: np.ndarray) -> Fields:
        if array.dtype.hasobject:
            return {"$objects": self.encode_value(array.tolist())}
        if array.dtype.kind not in "biufM":
            raise _UnsupportedTypeError(f"ndarray of {array.dtype}")
        if id(array) not in self._references:
            name = array.dtype.name
            order: Any = "F" if np.isfortran(array) else "C"  # it affects the rounding of matrix products
            reference = {"$array": name, "offset": self._sizes[name], "shape": array.shape, "order": order}
            self._references[id(array)] = array, reference
            self.flat_arrays[name].append(array.ravel(order))
            self._sizes[name] += array.size
        return self._references[id(array)][1]

    def _encode_instance(self, instance: Any) -> Any:
        package, _, module = type(instance).__module__.partition(".")
        class_path = f"{module if package == __package__ else package}.{type(instance).__qualname__}"
        if converter := _CONVERTERS.get(class_path):
            return self.encode_value(converter(instance))
        if (type_name := _TYPE_NAMES.get(class_path)) is None:
            raise _UnsupportedTypeError(class_path)
        spec = _TYPES[type_name]
        return {"$type": type_name} | {
            name: None if name in (*spec.omitted_fields, *_THREAD_FIELDS) else self.encode_value(value)
            for name, value in (spec.export or _get_attributes)(instance).items()
        }


def _decode_model(path: Path, archive: zipfile.ZipFile, n_jobs: int) -> FittedModel:
    """Invert `_encode_members`."""
    flat_arrays = {}
    for name in dict.fromkeys(archive.namelist()):
        if name.endswith(".npy"):
            with archive.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
            flat_arrays[array.dtype.name] = array.astype(array.dtype.newbyteorder("="), copy=False)

    def decode_object(fields: Fields) -> Any:
        """Return the value of a JSON object, whose members are already decoded."""
        match fields:
            case {"$array": name, "offset": offset, "shape": shape, "order": order}:
                return flat_arrays[name][offset : offset + math.prod(shape)].reshape(shape, order=order)
            case {"$tuple": items}:
                return tuple(items)
            case {"$dict": items}:
                return dict(items)
            case {"$float": text}:
                return float(text)
            case {"$objects": items}:
                return np.array(items, object)
        if (spec := _TYPES.get(type_name := fields.pop("$type"))) is None:
            raise UserError(f"{path}: this release has no stored type {type_name!r}; upgrade lwrdg")
        fields |= {name: n_jobs for name in _THREAD_FIELDS if name in fields}
        if spec.restore:
            return spec.restore(**fields)
        module, _, class_name = spec.class_path.rpartition(".")
        return _build_instance(getattr(import_module(f"{__package__}.{module}"), class_name), fields)

    return json.loads(archive.read(_MODEL_MEMBER), object_hook=decode_object)


def _get_attributes(instance: Any) -> Fields:
    """Return the fields of a named tuple, or an object's attributes without its cached properties."""
    if isinstance(instance, tuple):
        return instance._asdict()  # type: ignore[attr-defined]
    return {
        name: value
        for name, value in vars(instance).items()
        if not isinstance(getattr(type(instance), name, None), cached_property)
    }


def _build_instance(stored_class: Any, fields: Fields) -> Any:
    if issubclass(stored_class, tuple) or is_dataclass(stored_class):
        return stored_class(**fields)
    instance = object.__new__(stored_class)  # the constructor would fit it
    vars(instance).update(fields)
    return instance
