import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from isotrope.corpus import Examples, Split, read
from isotrope.corpus.base import match_key
from isotrope.encoder.model import Encoder
from isotrope.encoder.settings import ModelError
from isotrope.training import teacher
from isotrope.training.batches import Batches
from isotrope.training.lessons import lessons
from isotrope.training.record import recorded_holdout
from isotrope.training.teacher import Teacher, cut_student, imitation, kept_layers
from isotrope.workflows.distill import distill
from isotrope.workflows.export import export
from isotrope.workflows.train import train

CPU = torch.device("cpu")


def test_a_student_learns_its_teachers_vectors_and_exports(
    run, tiny_model, graph_folder, reference
):
    status, printed, _ = run(
        "distill", graph_folder, "--teacher", tiny_model, "--out", "s", "--epochs", 12
    )
    exam = json.loads(Path("s/isotrope.json").read_text())["distillation"]
    unseen = [entity.text for entity in read(graph_folder).held_out(Split())]
    taught, own = (
        reference(m, unseen, prompt_name="document") for m in (tiny_model, Path("s").resolve())
    )
    untrained = cut_student(Encoder.load(tiny_model, CPU), 1).embed(unseen, prompt="document")
    cosine = (taught * own).sum(axis=1).mean()
    assert status == 0
    assert 1 - cosine < (1 - (taught * untrained).sum(axis=1).mean()) / 4
    assert exam["mean_cosine"] == pytest.approx(cosine, abs=2e-3)
    assert (exam["student_layers"], exam["task"]["queries"]) == (1, len(unseen))
    assert f"keeps {exam['task']['kept']:.1%}" in printed
    assert printed in Path("s/README.md").read_text()
    assert export("s", out="repository", target="l4").manifest.text_rules["prompts"]["query"]


def test_it_sees_every_kept_entity_and_nothing_that_is_held_out(graph_folder):
    graph = read(graph_folder)
    queries, documents = graph.visible_texts(Split(), graph.examples(Split()))
    held_out = graph.held_out(Split())
    hidden = {match_key(text) for e in held_out for text in (e.name, e.text, *e.aliases)}
    assert not hidden & set(map(match_key, queries + documents))
    assert (len(queries), len(documents)) == (2 * (300 - len(held_out)), 300 - len(held_out))


@given(st.integers(2, 300), st.integers(2, 300), st.lists(st.tuples(*[st.integers(0, 400)] * 2)))
def test_lessons_hold_every_text_and_no_other(query_count, document_count, links):
    queries, documents = (
        [f"{side}{n}" for n in range(count)]
        for side, count in (("q", query_count), ("d", document_count))
    )
    pairs = Examples()
    for query, document in dict(links).items():
        pairs.add(f"q{query}", f"d{document}")
    rows = lessons(queries, documents, pairs, seed=0)
    passages = [text for text in rows.positives if len(text) >= 200]
    assert set(rows.anchors) == set(queries)
    assert {part for text in rows.positives for part in text.split(". ")} == set(documents)
    assert set(documents) <= set(rows.positives)
    assert max(query_count, document_count) // 64 <= len(passages) <= len(rows) // 64
    for query, document in zip(pairs.anchors, pairs.positives, strict=True):
        if query in queries and document in documents:
            assert rows.positives[rows.anchors.index(query)] == document


def test_only_a_graphs_own_pairs_are_drawn_together(graph_folder):
    graph = read(graph_folder)
    pairs = graph.examples(Split())
    rows = lessons(*graph.visible_texts(Split(), pairs), pairs, seed=0)
    batch = Batches(rows, 64, seed=0).at(0)
    vectors = functional.normalize(torch.randn(128, 8, generator=torch.manual_seed(0)))
    terms = imitation(vectors.requires_grad_(), vectors.detach(), torch.from_numpy(batch.excluded))
    terms["pairs"].backward()
    texts = {
        name: entity.text for entity in graph.entities for name in (entity.name, *entity.aliases)
    }
    own = [texts[q] == d for q, d in zip(batch.anchors, batch.candidates, strict=True)]
    assert terms["imitation"] == 0
    assert 16 < sum(own) < 48
    assert vectors.grad[:64].any(dim=1).tolist() == own


def test_bare_texts_are_judged_by_likeness_alone(tiny_model, graph_folder, tmp_path):
    (tmp_path / "t.txt").write_text("\n".join(read(graph_folder).documents().values()))
    exam = distill(tmp_path / "t.txt", teacher=tiny_model, out=tmp_path / "s", max_steps=2)
    assert exam.task is None
    assert 0 < exam.mean_cosine < 1


def test_what_the_teacher_trained_on_is_never_asked(tiny_model, graph_folder, tmp_path):
    train(graph_folder, base=tiny_model, out=tmp_path / "t", holdout=0.0, max_steps=1)
    exam = distill(graph_folder, teacher=tmp_path / "t", out=tmp_path / "s", max_steps=1)
    assert (exam.task, exam.mean_cosine, recorded_holdout(str(tmp_path / "s"))) == (None, None, 0)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "mpnet", "modernbert", "qwen3"])
def test_each_architecture_is_cut_to_its_own_layers(make_model, awkward_texts, tmp_path, kind):
    whole = Encoder.load(make_model(kind, layers=4), CPU)
    student = cut_student(whole, 2)
    weights = whole.network.state_dict()
    for name, weight in student.network.state_dict().items():
        assert torch.equal(weight, weights[name.replace(".1.", ".3.")])
    assert (whole.depth, student.depth) == (4, 2)
    student.save(tmp_path)
    stored = Encoder.load(tmp_path, CPU).embed(awkward_texts)
    np.testing.assert_allclose(student.embed(awkward_texts), stored, atol=1e-6)
    with pytest.raises(ModelError, match="under the 4"):
        cut_student(whole, 4)


def test_the_last_layer_is_always_kept():
    assert [kept_layers(12, n) for n in (1, 2, 4)] == [[11], [0, 11], [0, 4, 7, 11]]


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_the_teacher_gives_each_side_its_prompt(tiny_model, reference, monkeypatch, cache_bytes):
    monkeypatch.setattr(teacher, "_CACHE_BYTES", cache_bytes)
    own = Teacher(Encoder.load(tiny_model, CPU), 96, torch.float32)
    own.vectors(["pay"], ["order"])
    expected = [reference(tiny_model, ["pay", "x"], prompt_name=n) for n in ("query", "document")]
    np.testing.assert_allclose(
        own.vectors(["pay", "x"], ["pay", "x"]), np.vstack(expected), atol=1e-3
    )
