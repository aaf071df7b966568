"""Typed values that are also their own JSON objects."""

from collections.abc import Mapping
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

R = TypeVar("R", bound="Record")


class Record(dict[str, Any]):
    """The base of a frozen dataclass (with `eq=False`) that can also be indexed, merged and dumped as a dict."""

    def __post_init__(self) -> None:
        self.update(vars(self))

    @classmethod
    def of(cls: type[R], values: Mapping[str, Any]) -> R:
        """From a JSON object, with the records inside it. Keys that are not fields are left out."""
        kinds = get_type_hints(cls)
        return cls(**{name: _typed(kind, values[name]) for name, kind in kinds.items() if name in values})


def _typed(kind: Any, value: Any) -> Any:
    if get_origin(kind) is list:
        return [_typed(get_args(kind)[0], item) for item in value]
    return kind.of(value) if isinstance(value, Mapping) and not get_origin(kind) else value
