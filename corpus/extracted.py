"""Values as GraphRAG, LightRAG and nano-graphrag store what a language model extracted."""


def unquoted(value: str) -> str:
    """Older versions keep the quotes that the model wrote, sometimes only one of the two."""
    value = value.strip()
    opens, closes = value.startswith('"'), value.endswith('"')
    if (opens and closes) or ((opens or closes) and value.count('"') % 2):
        return value[opens : len(value) - closes].strip()
    return value


def merged_values(value: str) -> list[str]:
    """The distinct values that `<SEP>` joins."""
    return list(dict.fromkeys(filter(None, map(unquoted, value.split("<SEP>")))))
