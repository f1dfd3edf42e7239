"""The text that stands for an entity."""

import re
from functools import lru_cache

NATIVE = "{name}: {description}"

_FIELDS = ("name", "description", "type")
_FIELD = re.compile(r"\{([^{}\"]*)\}")
_DESCRIPTION_WITH_ITS_SEPARATOR = re.compile(r"[\s:：,，;；.。|–—-]{0,8}\{description\}")


def check_template(template: str) -> None:
    fields = set(_FIELD.findall(template))
    if not fields <= set(_FIELDS) or not fields & {"name", "description"}:
        raise ValueError(
            f"the template {template!r} needs {{name}} or {{description}}, "
            "may have {type}, and can have no other field"
        )


def render(template: str, name: str, description: str, type: str) -> str:
    return _format_string(template, bool(description)).format(name, description, type) or name


@lru_cache
def _format_string(template: str, described: bool) -> str:
    """Only the three fields stay live: every other brace is escaped."""
    if not described:
        template = _DESCRIPTION_WITH_ITS_SEPARATOR.sub("", template)
    parts = re.split(rf"\{{({'|'.join(_FIELDS)})\}}", template)
    parts[::2] = [part.replace("{", "{{").replace("}", "}}") for part in parts[::2]]
    parts[1::2] = [f"{{{_FIELDS.index(part)}}}" for part in parts[1::2]]
    return "".join(parts)
