"""The result store: one JSON file for each method's result on each fold, at the path that its key spells.

Files are written atomically and never modified, so concurrent runs can share a store without locks.
"""

import json
import logging
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from lwrdg_cli.engine.arrays import Floats
from lwrdg_cli.errors import UserError
from lwrdg_cli.file_io import compute_digest, write_atomically
from lwrdg_cli.metrics import count_observed, sum_squared_errors

FORMAT = 1
_PREDICTION_DTYPE = np.dtype("<f8")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FoldResult:
    """One method's result on one fold. The errors are sums over each target's observed test cells.

    The field names are stored. A result that `reuse` read from `folds.csv` has no validation or predictions.
    """

    key: str
    k: int | None
    test_rows: int
    squared_errors: list[float]
    baseline_errors: list[float]  # squared errors of the training rows' mean
    task: str  # the same for all results that were computed together
    seconds: float  # an equal fraction of that task's CPU time
    absolute_errors: list[float] = field(default_factory=list)
    test_counts: list[int] = field(default_factory=list)  # of each target's cells; empty if none is missing
    settings: dict[str, Any] = field(default_factory=dict)
    validation: dict[str, dict[str, float]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    packed_predictions: str = field(default="", repr=False)

    @classmethod
    def from_predictions(
        cls, key: str, predictions: Floats, test_targets: Floats, baseline_errors: Floats, **fields: Any
    ) -> FoldResult:
        """Score `predictions` against `test_targets`, both [row, target]. NaN there is not scored."""
        is_missing = np.isnan(test_targets)
        return cls(
            key=key,
            test_rows=len(test_targets),
            squared_errors=sum_squared_errors(test_targets, predictions).tolist(),
            baseline_errors=baseline_errors.tolist(),
            absolute_errors=np.where(is_missing, 0, np.abs(test_targets - predictions)).sum(axis=0).tolist(),
            test_counts=count_observed(test_targets).tolist() if is_missing.any() else [],
            packed_predictions=b64encode(predictions.astype(_PREDICTION_DTYPE).tobytes()).decode(),
            **fields,
        )

    @property
    def predictions(self) -> Floats:
        """The predictions, by [test row, target]."""
        return np.frombuffer(b64decode(self.packed_predictions), _PREDICTION_DTYPE).reshape(
            self.test_rows, -1
        )


@dataclass(frozen=True)
class Failure:
    """The reason why one method has no result on one fold. Only a timeout is stored."""

    key: str
    message: str
    traceback: str = ""
    timeout: float | None = None  # the limit in seconds, if the fold exceeded it

    @classmethod
    def from_timeout(cls, key: str, timeout: float) -> Failure:
        """Return the failure of a fold that was stopped after `timeout` seconds."""
        return cls(key, f"timed out after {timeout:g} s: raise its `timeout` to retry", timeout=timeout)


type Outcome = FoldResult | Failure


class ResultSource(Protocol):
    """A directory of earlier fold results: the store, or a run directory named by `reuse`."""

    directory: Path

    def read_result(self, key: str) -> FoldResult | None:
        """Return the result with exactly this key, or None."""

    def index_settings(self) -> dict[str, dict[str, Any]]:
        """Return the method's settings for each DATA/FOLDS/METHOD that has a result."""


def compute_task_id(keys: Iterable[str]) -> str:
    """Return the id that the results of one task share."""
    return compute_digest(" ".join(keys), 12)


class ResultStore:
    """The directory in which a run saves each fold result as soon as it is computed."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, key: str, suffix: str = ".json") -> Path:
        """Return the file of the result with this key or, with the `suffix` ".timeout", of its timeout."""
        return self.directory / f"{key}{suffix}"

    def read_result(self, key: str, *, logs_corruption: bool = True) -> FoldResult | None:
        """Return the result with this key, or None if its file is missing or corrupt.

        Raise `UserError` if the file has a newer format.
        """
        path = self.get_path(key)
        try:
            fields = json.loads(path.read_bytes())
            if (version := fields.pop("format")) > FORMAT:
                raise UserError(
                    f"{path} has format {version}, from a newer lwrdg: upgrade, or give another --store"
                )
            if version != FORMAT or fields.pop("crc32") != _compute_checksum(fields) or fields["key"] != key:
                raise ValueError("the format, checksum or key is wrong")
            return FoldResult(**fields)
        except UserError:
            raise
        except FileNotFoundError, NotADirectoryError:
            return None
        except ValueError, KeyError, TypeError, AttributeError:
            if logs_corruption:
                _log.warning("%s is corrupt, and will be computed again", path)
            return None

    def index_settings(self) -> dict[str, dict[str, Any]]:
        """Return the method's settings for each DATA/FOLDS/METHOD that has a result.

        METHOD is a digest of the settings, so one readable file for each distinct METHOD suffices.
        """
        settings_by_method: dict[str, dict[str, Any]] = {}
        index = {}
        for directory in sorted(self.directory.glob("*/*/*/")):
            result_key = directory.relative_to(self.directory).as_posix()
            for path in directory.glob("fold-*.json"):
                with suppress(UserError, OSError):  # this run may not need the file
                    if directory.name not in settings_by_method and (
                        result := self.read_result(f"{result_key}/{path.stem}", logs_corruption=False)
                    ):
                        settings_by_method[directory.name] = result.settings
                if directory.name in settings_by_method:
                    index[result_key] = settings_by_method[directory.name]
                    break
        return index

    def write_result(self, result: FoldResult) -> None:
        """Save `result`, unless a newer release has written its key since this run started."""
        self.read_result(result.key, logs_corruption=False)  # rejects a newer format
        fields = dict(vars(result))
        if not result.test_counts:  # releases without this field can then share the store
            del fields["test_counts"]
        document = {"format": FORMAT, "crc32": _compute_checksum(fields), **fields}
        write_atomically(self.get_path(result.key), json.dumps(document) + "\n")

    def read_timeout(self, key: str) -> float:
        """Return the timeout that this fold has exceeded, or 0 if its file is missing or corrupt."""
        try:
            return float(self.get_path(key, ".timeout").read_bytes())
        except OSError, ValueError:
            return 0.0

    def write_timeout(self, key: str, timeout: float) -> None:
        """Record that this fold has exceeded `timeout` seconds."""
        write_atomically(self.get_path(key, ".timeout"), f"{timeout}\n")

    def remove_result(self, key: str) -> None:
        """Delete the result and the timeout with this key, if they exist."""
        self.get_path(key).unlink(missing_ok=True)
        self.get_path(key, ".timeout").unlink(missing_ok=True)


def _compute_checksum(fields: dict[str, Any]) -> int:
    """Return a CRC of the parsed content, which indentation and line endings do not affect."""
    small_fields = json.dumps({**fields, "packed_predictions": None}, sort_keys=True)
    return zlib.crc32(fields["packed_predictions"].encode(), zlib.crc32(small_fields.encode()))
