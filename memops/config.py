"""One strict converter between frozen attrs configs and JSON: for `--set`, config files and checkpoints."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs
import cattrs
from cattrs.gen import make_dict_unstructure_fn
from cattrs.preconf.json import make_converter

from .errors import MemopsError, one_line, suggest

T = TypeVar("T")


@attrs.frozen
class NoSettings:
    """The config of a component that has nothing to set."""


@attrs.frozen
class Choice:
    """A registered component, and the settings to build it with."""

    name: str
    config: dict[str, Any] = attrs.field(factory=dict)


def between(default: T, low: float, high: float = math.inf) -> T:
    """An attrs field whose number, or each of whose numbers, lies in [low, high]."""

    def check(_: object, field: "attrs.Attribute[Any]", value: Any) -> None:
        numbers = value if isinstance(value, tuple) else [value]
        if value is not None and not all(low <= number <= high for number in numbers):
            bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
            raise MemopsError(f"{field.name} must be {bounds}, not {value}")

    return attrs.field(default=default, validator=check)


def local(default: T) -> T:
    """An attrs field that says only how or where to compute, so that changing it makes no result stale."""
    return attrs.field(default=default, metadata={"local": True})


def portable(cls: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a config class, without its `local` ones."""
    skipped = {field.name for field in attrs.fields(cls) if field.metadata.get("local")}
    return {key: value for key, value in settings.items() if key not in skipped}


def _only(wanted: str, accepts: Callable[[Any], bool]) -> Callable[[Any, type], Any]:
    def convert(value: Any, kind: type) -> Any:
        if not accepts(value):
            raise MemopsError(f"expected {wanted}, not {value!r}")
        return kind(value)

    return convert


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _literal(value: Any, kind: Any) -> Any:
    if value not in get_args(kind):
        raise MemopsError(f"{value!r} is not an option. {suggest(str(value), get_args(kind))}")
    return value


_converter = make_converter(forbid_extra_keys=True)
# cattrs would call bool("false") and int(2.5); a setting must never be misread.
_converter.register_structure_hook(bool, _only("true or false", lambda v: isinstance(v, bool)))
_converter.register_structure_hook(int, _only("a whole number", lambda v: _is_number(v) and v == int(v)))
_converter.register_structure_hook(float, _only("a number", _is_number))
_converter.register_structure_hook(str, _only("text", lambda v: isinstance(v, str)))
_converter.register_structure_hook_func(lambda kind: get_origin(kind) is Literal, _literal)


def _several(value: Any, kind: Any) -> tuple[Any, ...]:
    """Read a `tuple[X, ...]`. cattrs would split text into its characters, and refuse a single number."""
    if isinstance(value, str):
        value = [item.strip() for item in value.split(",") if item.strip()]
    items = value if isinstance(value, Iterable) else [value]
    return tuple(_converter.structure(item, get_args(kind)[0]) for item in items)


_converter.register_structure_hook_func(lambda kind: get_origin(kind) is tuple and ... in get_args(kind), _several)


def beside(partner: str) -> Any:
    """An optional field of a `Sparse` class that is written, even as null, wherever `partner` is."""
    return attrs.field(default=None, metadata={"beside": partner})


def _omit_absent(cls: type) -> Callable[[Any], dict[str, Any]]:
    """A field that is None by default is left out while it is None, unless the field named as `beside` is there."""
    write: Callable[[Any], dict[str, Any]] = make_dict_unstructure_fn(cls, _converter)
    optional = {
        field.name: field.metadata.get("beside") for field in attrs.fields(cls) if field.default is None and field.init
    }

    def convert(record: Any) -> dict[str, Any]:
        data = write(record)
        for name, partner in optional.items():
            if data[name] is None and (partner is None or getattr(record, partner) is None):
                del data[name]
        return data

    return convert


class Sparse:
    """Marks an attrs class whose optional fields are absent from its JSON, and not null."""


_converter.register_unstructure_hook_factory(lambda cls: attrs.has(cls) and issubclass(cls, Sparse), _omit_absent)


def _explain(error: BaseException, _: object) -> str:
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        key = str(min(error.extra_fields, key=str))
        return f"unknown setting '{key}'. {suggest(key, attrs.fields_dict(error.cl))}"
    return "missing" if isinstance(error, KeyError) else one_line(error)


def structure(data: Any, kind: type[T], where: str) -> T:
    """`data` as a `kind`. `where` names its origin in the error."""
    if not isinstance(data, Mapping):
        raise MemopsError(f"{where}: expected an object of settings, not {type(data).__name__}")
    try:
        return _converter.structure(data, kind)
    except cattrs.BaseValidationError as error:
        found = [line.rpartition(" @ $") for line in cattrs.transform_error(error, format_exception=_explain)]
        raise MemopsError("; ".join(f"{where}{path}: {fault}" for fault, _, path in found)) from None


def unstructure(config: Any) -> Any:
    """A config as JSON values."""
    return _converter.unstructure(config)


def defaults(cls: type) -> dict[str, Any]:
    """Return the plain defaults of a config class, as JSON values."""
    plain = [field for field in attrs.fields(cls) if not isinstance(field.default, attrs.Factory)]  # type: ignore[arg-type]
    return {field.name: unstructure(field.default) for field in plain if field.default is not attrs.NOTHING}


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    """Each leaf at which two JSON trees differ, as `path: old → new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            line
            for key in sorted(old.keys() | new.keys())
            for line in differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
        ]
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        old, new = list(old), list(new)
    return [] if old == new else [f"{path}: {old} → {new}"]
