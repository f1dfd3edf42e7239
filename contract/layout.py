"""Where a repository keeps a model's versions, and the steps of its ensembles.

Each version owns its steps and a copy of its config, so that none is ever changed once written.
The config at the top of the model's folder decides which version is served.
"""

import re
from pathlib import Path

CONFIG_FILE = "config.pbtxt"
WARMUP_FOLDER = "warmup"
DEPLOY_FOLDER = "deploy"

RESPONSE_CACHE_BYTES = 256 * 2**20

_STEP = re.compile(r"([\w.-]+)_v(\d+)_(?:tokenizer|encoder|merge)")


def step_name(model: str, version: int, role: str) -> str:
    return f"{model}_v{version}_{role}"


def is_step(name: str) -> bool:
    return _STEP.fullmatch(name) is not None


def steps_named_in(config: Path) -> list[str]:
    names = re.findall(r'model_name:\s*"([^"]*)"', config.read_text(encoding="utf-8"))
    return list(filter(is_step, names))


def version_folders(model: Path) -> dict[int, list[Path]]:
    """All that each version of the model in this folder consists of: its folder and its steps."""
    folders = {int(own.name): [own] for own in model.glob("*") if own.name.isdecimal()}
    for sibling in sorted(model.parent.glob("*")):
        if (step := _STEP.fullmatch(sibling.name)) and step[1] == model.name:
            folders.setdefault(int(step[2]), []).append(sibling)
    return folders
