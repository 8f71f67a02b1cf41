"""Dataclasses to and from JSON, and their JSON schema, all from the annotations."""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_hints: Any = functools.cache(typing.get_type_hints)


def dumps(value: Any, indent: int | None = None) -> str:
    separators = (",", ": " if indent else ":")
    return json.dumps(dataclasses.asdict(value), indent=indent, separators=separators, allow_nan=False)


def load(kind: type[T], value: Any, field: str = "the content") -> T:
    """Raises ValueError unless the value has the type. Fields that a later armc adds are passed over."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    result: Any = value
    if origin is types.UnionType:
        result = None if value is None else load(arguments[0], value, field)
    elif origin is list and isinstance(value, list):
        result = [load(arguments[0], item, field) for item in value]
    elif origin is dict and isinstance(value, dict):
        result = {key: load(arguments[1], item, field) for key, item in value.items()}
    elif dataclasses.is_dataclass(kind) and isinstance(value, dict):
        try:
            result = kind(**{key: load(hint, value[key], key) for key, hint in _hints(kind).items() if key in value})
        except TypeError as error:
            raise ValueError(str(error)) from error
    elif not (type(value) is kind or (kind is float and type(value) is int)):
        raise ValueError(f"{field} has {type(value).__name__} in place of {getattr(kind, '__name__', kind)}")
    elif isinstance(value, (int, float)) and not abs(value) < 1e100:
        raise ValueError(f"{field} is out of range")
    return typing.cast(T, result)


def schema(kind: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        inner = schema(arguments[0])
        return inner | {"type": [inner["type"], "null"]}
    if origin is list:
        return {"type": "array", "items": schema(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": schema(arguments[1])}
    if dataclasses.is_dataclass(kind):
        properties = {name: schema(hint) for name, hint in _hints(kind).items()}
        return {"type": "object", "required": list(properties), "properties": properties}
    return {"type": _SCALARS[kind]}
