"""Public questions with the passages that answer them."""

import csv
import json
import re
import zipfile
from pathlib import Path

from isotrope.corpus import Linking

_MEDQUAD_ANSWER = re.compile(r"Question: (.*?)(?: \(Also called.*?)?\s*\n.*?Answer: (.*)", re.S)


def read_passages(path: Path) -> Linking:
    """From a file in SQuAD's format, or the zip of MedQuAD answers that were judged for LiveQA."""
    links = _medquad(path) if path.suffix == ".zip" else _squad(path)
    return Linking.of((question for question, _ in links), (text for _, text in links), links)


def _squad(path: Path) -> list[tuple[str, str]]:
    passages = [p for page in json.loads(path.read_bytes())["data"] for p in page["paragraphs"]]
    return [(asked["question"], p["context"]) for p in passages for asked in p["qas"]]


def _medquad(path: Path) -> list[tuple[str, str]]:
    """Each answer begins with its own question, which is cut off it."""
    with zipfile.ZipFile(path) as archive:
        name = next(n for n in archive.namelist() if n.endswith(".csv") and "MACOSX" not in n)
        rows = csv.DictReader(archive.read(name).decode().splitlines(keepends=True))
    found = (_MEDQUAD_ANSWER.match(row["Answer"]) for row in rows)
    return [(each[1], each[2].strip()) for each in found if each]
