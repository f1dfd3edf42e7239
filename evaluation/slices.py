"""Parts and variants of a linking task. They depend on the data alone, so models compare."""

import re
from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np

from isotrope.corpus import Linking
from isotrope.corpus.names import words
from isotrope.evaluation.ranking import Places

LONG = 512  # words and marks. A tokenizer makes at least as many tokens of English

_SHORTEST_MISSPELT = 4  # a slip in a shorter text makes it another text
_CHINESE = re.compile("[\u3400-\u9fff]")
_MARK = re.compile(r"[^\w\s]")
_ENGLISH_FRAMES = (
    "what is the {}",
    "so it is about the {} then",
    "is there any {} in this",
    "a {}",
)
_CHINESE_FRAMES = ("请问{}是什么", "那个{}的话呢", "就是关于{}的", "有没有这个{}啊")


def misspelt(text: str, chance: Random) -> str | None:
    """With a letter dropped, swapped, changed or added. None if the text has no room for that."""
    places = [place for place in range(1, len(text) - 1) if text[place : place + 2].isalpha()]
    if not places or len(text) < _SHORTEST_MISSPELT:
        return None
    place = chance.choice(places)
    first, second = text[place], text[place + 1]
    # A stray letter comes from the text itself, so that it is of the same script.
    stray = chance.choice([letter for letter in text if letter.isalpha()])
    slips = (second, second + first, stray + second, first + stray + second)
    slip = chance.choice([each for each in slips if each.lower() != (first + second).lower()])
    return text[:place] + slip + text[place + 2 :]


def with_typos(task: Linking) -> Linking:
    chance = Random(0)
    slips = [misspelt(query, chance) for query in task.queries]
    answers = [own for own, slip in zip(task.answers, slips, strict=True) if slip]
    return Linking(list(filter(None, slips)), task.candidates, answers)


def with_stop_words(task: Linking) -> Linking:
    chance = Random(0)
    frames = (_CHINESE_FRAMES if _CHINESE.search(q) else _ENGLISH_FRAMES for q in task.queries)
    queries = [chance.choice(own).format(q) for own, q in zip(frames, task.queries, strict=True)]
    return replace(task, queries=queries)


def by_rarity(task: Linking) -> dict[str, Places]:
    """Queries by how many candidates hold their rarest word: none, and the outer thirds."""
    asked = [set(words(query)) for query in task.queries]
    wanted = set().union(*asked)
    holders = Counter(word for text in task.candidates for word in wanted.intersection(words(text)))
    rarest = np.array([min((holders[word] for word in own), default=0) for own in asked])
    low, high = np.quantile(rarest[rarest > 0], [1 / 3, 2 / 3]) if rarest.any() else (0, 0)
    return {
        "frequent": np.flatnonzero((rarest >= high) & (rarest > low)),
        "rare": np.flatnonzero((rarest > 0) & (rarest <= low)),
        "unknown": np.flatnonzero(rarest == 0),
    }


def long_ones(task: Linking) -> Places:
    """Queries that are long, or have only long answers."""
    long = {n: _is_long(task.candidates[n]) for n in {n for own in task.answers for n in own}}
    rows = zip(task.queries, task.answers, strict=True)
    return np.flatnonzero([_is_long(query) or all(map(long.get, own)) for query, own in rows])


def _is_long(text: str) -> bool:
    return len(text) > LONG and len(words(text)) + len(_MARK.findall(text)) > LONG
