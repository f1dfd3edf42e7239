"""The files of one version of a served model, and the manifest that describes them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1

MANIFEST_FILE = "manifest.json"
ONNX_FILE = "model.onnx"
TORCHSCRIPT_FILE = "model.pt"
FUSED_FILE = "fused.pt"
TOKENIZER_FILE = "tokenizer.json"
PROBES_FILE = "probes.json"

INT8_BF16 = "int8+bf16"  # an int8 graph, with what lies between its products in bf16
IN_BF16 = ("bf16", INT8_BF16)


def graph_size(folder: Path) -> int:
    """In bytes, with any weights that are kept beside the graph."""
    names = ONNX_FILE, TORCHSCRIPT_FILE, FUSED_FILE
    return sum(file.stat().st_size for name in names for file in folder.rglob(f"{name}*"))


@dataclass(frozen=True)
class Manifest:
    space: str
    dimension: int
    backend: str
    target: str
    packs: bool  # whether texts are laid end to end, with no padding between them
    text_rules: dict[str, Any]  # the fields of encoder.tokens.TextRules
    cosine_floor: float  # to fp32, promised for every text
    # The precisions that it may run in, fastest first, with the cosine that each must reach
    # on the probes.
    precisions: dict[str, float]

    def write(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / MANIFEST_FILE).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        fields = json.loads(path.read_bytes())
        version = fields.pop("format_version", None)
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this Isotrope reads "
                f"{FORMAT_VERSION}; upgrade Isotrope"
            )
        return cls(**fields)
