"""Graphs, pairs and texts: reading them, and splitting them for training and evaluation."""

from isotrope.corpus.base import Corpus, DataError, Examples, Linking, Split
from isotrope.corpus.elements import Entity, Relation, TextUnit
from isotrope.corpus.graph import Graph
from isotrope.corpus.labelled import Labelled
from isotrope.corpus.options import ReadOptions
from isotrope.corpus.pairs import Pair, Pairs
from isotrope.corpus.read import read, stream
from isotrope.corpus.recipe import POSITIVES, Recipe
from isotrope.corpus.scored import ScoredPair, ScoredPairs
from isotrope.corpus.texts import Texts

__all__ = [
    "POSITIVES",
    "Corpus",
    "DataError",
    "Entity",
    "Examples",
    "Graph",
    "Labelled",
    "Linking",
    "Pair",
    "Pairs",
    "ReadOptions",
    "Recipe",
    "Relation",
    "ScoredPair",
    "ScoredPairs",
    "Split",
    "TextUnit",
    "Texts",
    "read",
    "stream",
]
