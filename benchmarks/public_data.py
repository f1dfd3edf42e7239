"""Turn a public data set, as it is published, into files that Isotrope reads."""

import argparse
import csv
import json
import random
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from urllib.parse import unquote

from wordnet import read_graph

from isotrope.corpus.base import match_key

Tables = dict[str, Iterable[dict[str, object]]]


def wordnet(source: Path) -> Tables:
    graph = read_graph(source)
    fields = ("id", "name", "description", "aliases", "type")
    return {
        "entities": ({field: asdict(e)[field] for field in fields} for e in graph.entities),
        "relations": (relation._asdict() for relation in graph.relations),
    }


def stsb(source: Path) -> Tables:
    """Training gets bare sentences: no score, no pairing, and none that another split has."""
    train, dev, test = (_rows(source / f"stsb-en-{part}.csv") for part in ("train", "dev", "test"))
    asked = {match_key(text) for row in dev + test for text in row[:2]}
    sentences = dict.fromkeys(t for row in train for t in row[:2] if match_key(t) not in asked)

    def scored(rows: list[list[str]]) -> list[dict[str, object]]:
        return [{"anchor": a, "positive": b, "score": float(score)} for a, b, score in rows]

    return {"train": _texts(sentences), "dev": scored(dev), "test": scored(test)}


def stard(source: Path) -> Tables:
    """The published development queries are the test, against every article that any cites."""
    links = {
        str(query["query_id"]): [
            (query["问题"].strip(), f"{name}：{text.strip()}")
            for name, text in query["相关法规"].items()
        ]
        for query in json.loads((source / "queries.json").read_bytes())
    }
    train, test = (
        [link for key, *_ in _fields(source / f"{part}.query.txt") for link in links[key]]
        for part in ("train", "dev")
    )
    return _retrieval(train, test, (article for _, article in train + test))


def aila(source: Path) -> Tables:
    """The first ten cases are for training, cut into passages. So are the statutes' titles."""
    statutes, train, test = {}, [], []
    for path in sorted((source / "Object_statutes").glob("*.txt")):
        title, _, body = path.read_text("utf-8").removeprefix("Title:").partition("Desc:")
        statutes[path.stem] = f"{title.strip()}: {body.strip()}"
        train.append((title.strip(), statutes[path.stem]))
    cases = dict(_fields(source / "Query_doc.txt", "||"))
    for case, _, statute, relevant in _fields(source / "relevance_judgments_statutes.txt", None):
        if relevant == "1" and statute in statutes:
            if int(case.removeprefix("AILA_Q")) <= 10:
                train += [(part, statutes[statute]) for part in textwrap.wrap(cases[case], 500)]
            else:
                test.append((cases[case].strip(), statutes[statute]))
    return _retrieval(train, test, statutes.values())


def abt_buy(source: Path) -> Tables:
    """Abt's products against all of Buy's."""

    def plain(record: str) -> str:
        _, name, description, _ = re.split(r"COL \w+ VAL", record)
        return f"{name.strip()}: {description.strip()}".removesuffix(": ")

    train, valid, test = (
        [(plain(abt), plain(buy), label == "1") for abt, buy, label in _fields(path)]
        for path in (source / f"{part}.txt" for part in ("train", "valid", "test"))
    )
    matches = ([row[:2] for row in rows if row[2]] for rows in (train + valid, test))
    return _retrieval(*matches, (buy for _, buy, _ in train + valid + test))


def dbp15k(source: Path) -> Tables:
    """Chinese names against English ones, with the customary 30% of the links for training."""
    names = {
        key: unquote(uri.partition("/resource/")[2]).replace("_", " ")
        for side in "12"
        for key, uri in _fields(source / f"ent_ids_{side}")
    }
    links = [(names[zh], names[en]) for zh, en in _fields(source / "ref_ent_ids")]
    random.Random(0).shuffle(links)
    train, test = links[: len(links) * 3 // 10], links[len(links) * 3 // 10 :]
    return {"train": _pairs(train), "test": _pairs(test)}


def banking77(source: Path) -> Tables:
    """Ten examples of each intent to train on, and ten more to choose settings on."""
    train, test = (_rows(source / f"{part}.csv")[1:] for part in ("train", "test"))
    asked = {match_key(text) for text, _ in test}
    random.Random(0).shuffle(train)
    intents = defaultdict(list)
    for text, label in train:
        if match_key(text) not in asked:
            intents[label].append({"text": text, "label": label})
    return {
        "train": (row for rows in intents.values() for row in rows[:10]),
        "dev": (row for rows in intents.values() for row in rows[10:20]),
        "test": ({"text": text, "label": label} for text, label in test),
    }


def _retrieval(
    train: list[tuple[str, str]], test: list[tuple[str, str]], candidates: Iterable[str]
) -> Tables:
    """A query that the test asks is never trained on."""
    asked = {match_key(query) for query, _ in test}
    return {
        "train": _pairs(link for link in train if match_key(link[0]) not in asked),
        "test": _pairs(test),
        "candidates": _texts(dict.fromkeys(candidates)),
    }


def _pairs(links: Iterable[tuple[str, str]]) -> list[dict[str, object]]:
    return [{"anchor": anchor, "positive": positive} for anchor, positive in dict.fromkeys(links)]


def _texts(texts: Iterable[str]) -> list[dict[str, object]]:
    return [{"text": text} for text in texts]


def _rows(path: Path) -> list[list[str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def _fields(path: Path, separator: str | None = "\t") -> list[list[str]]:
    return [line.split(separator) for line in path.read_text("utf-8").split("\n") if line.strip()]


def main() -> None:
    sets = {f.__name__: f for f in (wordnet, stsb, stard, aila, abt_buy, dbp15k, banking77)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=sets)
    parser.add_argument("source", type=Path, help="the folder with the published files")
    parser.add_argument("out", type=Path, help="the folder to write JSONL tables into")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for table, rows in sets[options.name](options.source).items():
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
        (options.out / f"{table}.jsonl").write_text("".join(lines), encoding="utf-8")
        print(f"{options.out / table}.jsonl: {len(lines):,} rows")


if __name__ == "__main__":
    main()
