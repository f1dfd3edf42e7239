"""What pairs, labelled texts and bare texts share: they have no graph to draw rows from."""

from abc import abstractmethod
from random import Random

from isotrope.corpus.base import Corpus, Examples, Split, match_key
from isotrope.corpus.recipe import AUTOMATIC, Recipe
from isotrope.corpus.variants import perturbed


class FlatCorpus(Corpus):
    def examples(self, split: Split, recipe: Recipe = AUTOMATIC) -> Examples:
        """The data's own rows and, with "perturbations", each again with a typo in its anchor."""
        for kind in recipe.positives or ():
            if kind != "perturbations":
                raise self._lacks("graph", f"the positives {kind!r}")
        if recipe.siblings:
            raise self._lacks("graph", "siblings")
        chance, hidden = Random(recipe.seed), self._hidden(split)
        examples = self._rows(hidden, chance)
        if recipe.positives:
            _add_perturbations(examples, hidden, chance)
        return examples

    @abstractmethod
    def _hidden(self, split: Split) -> set[str]:
        """The match keys of the held-out texts."""

    @abstractmethod
    def _rows(self, hidden: set[str], chance: Random) -> Examples: ...


def _add_perturbations(examples: Examples, hidden: set[str], chance: Random) -> None:
    variants = {
        match_key(anchor): [v for v in perturbed(anchor, chance) if match_key(v) not in hidden]
        for anchor in dict.fromkeys(examples.anchors)
    }
    for row in range(len(examples)):
        for variant in variants[match_key(examples.anchors[row])]:
            examples.add(variant, examples.positives[row], examples.negatives[row])
    examples.groups = [
        (*group, *(variant for text in group for variant in variants.get(match_key(text), ())))
        for group in examples.groups
    ]
