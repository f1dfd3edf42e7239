"""Settings that are kept as JSON in the parameters of a Triton config."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

_PREFIX = "isotrope."

_Own = TypeVar("_Own", bound="Parameters")


@dataclass(frozen=True)
class Parameters:
    """A field that a config lacks has its default."""

    @classmethod
    def keys(cls) -> dict[str, str]:
        return {field.name: _PREFIX + field.name for field in fields(cls)}

    def parameters(self) -> dict[str, str]:
        usual, keys = asdict(type(self)()), self.keys()
        return {keys[k]: json.dumps(v) for k, v in asdict(self).items() if v != usual[k]}

    @classmethod
    def of(cls: type[_Own], parameters: Mapping[str, str]) -> _Own:
        keys = {name: key for name, key in cls.keys().items() if parameters.get(key)}
        values = {name: _decode(key, parameters[key]) for name, key in keys.items()}
        return cls(**{k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})


def _decode(key: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise ValueError(f"the parameter {key} must be JSON, not {text[:40]}") from None
