"""Parsing of a config's YAML or dict within size limits, with errors that locate a key."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError

from lwrdg_cli.errors import UserError, suggest_name

MAX_CONFIG_BYTES = 250_000
MAX_CONFIG_VALUES = 100_000  # with every alias expanded

type Location = tuple[str | int, ...]  # the keys and list indices that lead to a value


class ConfigLoader(yaml.SafeLoader):
    """Reads `1e-3` as a number, as YAML 1.2 does. PyYAML's default would pass a string to the model."""


ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


class ConfigFile:
    """A parsed YAML file. If `content` is not None, it replaces the file at `path`, and has no lines."""

    def __init__(self, path: Path, content: Mapping[str, Any] | None = None) -> None:
        self.path = path
        self._root: yaml.Node | None = None
        try:
            self.content: dict[str, Any] = (
                self._parse_file() if content is None else self._convert_value(content, count(1))
            )
        except RecursionError as error:
            raise UserError(f"{path} is nested too deeply to be a config") from error

    def _convert_value(self, value: Any, value_counter: Iterator[int]) -> Any:
        """Return a copy of `value` with lists for arrays, text for paths, and other objects unchanged."""
        if next(value_counter) > MAX_CONFIG_VALUES:
            raise UserError(f"{self.path} has over {MAX_CONFIG_VALUES:,} values: use fewer")
        if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's and pandas' types
            value = value.tolist()
        match value:
            case Path():
                return str(value)
            case Mapping():
                return {key: self._convert_value(item, value_counter) for key, item in value.items()}
            case list() | tuple() | range():
                return [self._convert_value(item, value_counter) for item in value]
        return value

    def _parse_file(self) -> dict[str, Any]:
        path = self.path
        with path.open("rb") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise UserError(
                f"{path} is over {MAX_CONFIG_BYTES:,} bytes, the limit for a config: is it the right file?"
            )
        try:
            loader = ConfigLoader(text)
            self._root = loader.get_single_node()
            if not isinstance(self._root, yaml.MappingNode):
                raise UserError(f"{path} is not a config: it needs the keys `datasets:` and `methods:`")
            self._check_nodes(self._root)
            return loader.construct_document(self._root)
        except UserError:
            raise
        except yaml.MarkedYAMLError as error:
            line_number = error.problem_mark.line + 1 if error.problem_mark else 1
            cause = ", ".join(filter(None, [error.context, error.problem]))
            raise UserError(f"{path}, line {line_number}: not valid YAML ({cause})") from error
        except yaml.YAMLError as error:
            raise UserError(f"{path} is not UTF-8 or UTF-16 text: save it as UTF-8") from error
        except (ValueError, KeyError) as error:
            raise UserError(f"{path}: a value cannot be parsed ({error}): put it in quotes") from error

    def make_error(self, location: Location, message: str) -> UserError:
        """Return an error that starts with the file, and the line and key of `location`."""
        if self._root is None:
            return UserError(f"{self.path}{''.join(f'[{part!r}]' for part in location)}: {message}")
        key = ".".join(part for part in location if isinstance(part, str))
        prefix = f"{key}: " if key else ""
        return UserError(f"{self.path}, line {self._find_line_number(location)}: {prefix}{message}")

    def validate_value[Model: BaseModel](
        self, model: type[Model], value: object, location: Location
    ) -> Model:
        """Return `value`, which is at `location`, as an instance of `model`."""
        with self.locate_errors(location, model):
            return model.model_validate(value)

    @contextmanager
    def locate_errors(self, location: Location, model: type[BaseModel] = BaseModel) -> Iterator[None]:
        """Raise a UserError or ValidationError at `location`. An unknown key is matched against `model`."""
        try:
            yield
        except UserError as error:
            raise self.make_error(location, str(error)) from error
        except ValidationError as error:
            # A misspelt key also causes a "missing" error, which is less helpful.
            first = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
            raise self.make_error((*location, *first["loc"]), _format_error(dict(first), model)) from error

    def _check_nodes(self, root: yaml.Node) -> None:
        """Check each mapping's keys, and the number of values before any alias is expanded in memory."""
        nodes = [root]
        for node in nodes:  # breadth first: the loop appends each node's children
            if isinstance(node, yaml.MappingNode):
                self._check_keys(node)
                nodes += [value for _, value in node.value]
            elif isinstance(node, yaml.SequenceNode):
                nodes += node.value
            if len(nodes) > MAX_CONFIG_VALUES:
                raise UserError(
                    f"{self.path} has over {MAX_CONFIG_VALUES:,} values with its aliases expanded: use fewer"
                )

    def _check_keys(self, mapping: yaml.MappingNode) -> None:
        """Reject a key that is not a scalar, and duplicates, of which YAML would silently keep the last."""
        seen_keys = set()
        for key, _ in mapping.value:
            prefix = f"{self.path}, line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise UserError(f"{prefix}: a key must be a scalar, not a list or a mapping")
            if key.value in seen_keys:
                raise UserError(f"{prefix}: the key {key.value!r} occurs twice: merge the two")
            seen_keys.add(key.value)

    def _find_line_number(self, location: Location) -> int:
        """Return the line of the longest prefix of `location` that the file has."""
        node: Any = self._root
        start_node = node
        for part in map(str, location):
            children = {}
            if isinstance(node, yaml.MappingNode):
                children = {key.value: (key, value) for key, value in node.value}
            elif isinstance(node, yaml.SequenceNode):
                children = {str(index): (item, item) for index, item in enumerate(node.value)}
            if part not in children:
                break
            start_node, node = children[part]
        return start_node.start_mark.line + 1


def _format_error(detail: dict[str, Any], model: type[BaseModel]) -> str:
    """Reword one of pydantic's errors for the author of a YAML file."""
    match detail["type"]:
        case "extra_forbidden" | "invalid_key":
            *parent_keys, key = detail["loc"]
            for parent_key in parent_keys:  # a nested model, which may be optional
                annotation: Any = model.model_fields[parent_key].annotation
                model = next(iter(get_args(annotation)), annotation)
            return f"unknown key; {suggest_name(str(key), model.model_fields)}"
        case "missing":
            return "this key is missing"
        case "value_error":
            return str(detail["ctx"]["error"])
        case "model_type" | "dict_type":
            return "give keys and values here, as {key: value}"
        case "string_type" if detail["input"] is not None and not isinstance(detail["input"], list | dict):
            return f"YAML reads this as {detail['input']}, not as text: put it in quotes"
    return str(detail["msg"]).replace("Input should", "this should")
