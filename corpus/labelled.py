"""Texts with a class each, such as an intent. Texts of one class are each other's positives."""

from collections import defaultdict
from dataclasses import dataclass
from heapq import nlargest
from random import Random

from isotrope.corpus.base import Examples, Linking, Split, match_key, position
from isotrope.corpus.flat import FlatCorpus
from isotrope.corpus.layouts import Layout
from isotrope.corpus.pairs import held_out_keys
from isotrope.corpus.tables import Table
from isotrope.corpus.texts import rows_by_id

LABELLED = Layout("texts", ("text", "label"), ("id",), {"label": "category|intent|class"})

_EXEMPLARS_PER_LABEL = 16


@dataclass(frozen=True)
class Labelled(FlatCorpus):
    source: str
    texts: dict[str, str]  # by id
    labels: dict[str, str]  # by id

    def summary(self) -> str:
        return f"{len(self.texts):,} texts with {len(set(self.labels.values())):,} labels"

    def documents(self) -> dict[str, str]:
        return self.texts

    def linking(self, split: Split, examples: "Labelled | None" = None) -> Linking:
        """Held-out texts against a few exemplars of every label: right with any of their own.

        The exemplars are up to half of a label's own texts, or else come from `examples`.
        """
        offered = (examples or self)._classes()
        chosen = {name: _exemplars(own, 1 if examples else 2) for name, own in offered.items()}
        candidates = {key: text for own in chosen.values() for key, text in own.items()}
        asked = [
            (text, chosen[label])
            for label, texts in self._classes().items()
            for key, text in texts.items()
            if label in chosen and key not in candidates and split.holds_out(key)
        ]
        links = ((text, candidates[key]) for text, exemplars in asked for key in exemplars)
        return Linking.of((text for text, _ in asked), candidates.values(), links)

    def _hidden(self, split: Split) -> set[str]:
        return held_out_keys(self.texts.values(), split)

    def _rows(self, hidden: set[str], chance: Random) -> Examples:
        examples = Examples()
        for texts in self._classes().values():
            if kept := [text for key, text in texts.items() if key not in hidden]:
                chance.shuffle(kept)
                for place, text in enumerate(kept):
                    examples.add(text, kept[place - 1])
                examples.groups.append(tuple(kept))
        return examples

    def _classes(self) -> dict[str, dict[str, str]]:
        """Each label's distinct texts, by match key."""
        classes: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for key, text in self.texts.items():
            classes[match_key(self.labels[key])].setdefault(match_key(text), text)
        return classes


def _exemplars(texts: dict[str, str], one_in: int) -> dict[str, str]:
    """Those that a growing split would hold out last."""
    count = min(_EXEMPLARS_PER_LABEL, -(-len(texts) // one_in))
    return {key: texts[key] for key in nlargest(count, texts, key=position)}


def read_labelled(table: Table) -> Labelled:
    texts, labels = {}, {}
    for key, row in rows_by_id(table):
        texts[key], labels[key] = row.required("text"), row.required("label")
    return Labelled(str(table.path), texts, labels)
