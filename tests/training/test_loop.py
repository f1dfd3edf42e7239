import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from isotrope.corpus import Pair, Pairs, Split, Texts, read
from isotrope.encoder.model import Encoder
from isotrope.evaluation import measure_geometry, score
from isotrope.training import validation
from isotrope.training.checkpoints import RunFolder
from isotrope.training.config import TrainConfig
from isotrope.training.health import Health
from isotrope.training.loop import fit
from isotrope.training.prototypes import NamedPrototypes
from isotrope.workflows.train import train

CPU = torch.device("cpu")


def weights_of(encoder):
    return torch.cat([weight.detach().flatten().cpu() for weight in encoder.network.parameters()])


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "triplet"},
        {"mined_negatives": 2, "mining_margin": -2.0},
        {"mined_negatives": 2, "mining_margin": -2.0, "negatives": "explicit"},
        {"grouping": 4},
        {"inverse_frequency": True},
        {"curriculum": True},
        {"temperature_schedule": "linear"},
        {"temperature_schedule": "learned"},
        {"uniformity_weight": 1.0},
        {"queue_size": 64},
        {"prototypes": 4},
        {"matryoshka": [8]},
        {"mlm_weight": 1.0},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_each_switch_reaches_the_weights(trained, make_masked_model, settings):
    model = make_masked_model("bert")
    plain, switched = (trained(model, **each)[0].embed(["abcd efgh"]) for each in ({}, settings))
    assert np.abs(plain - switched).max() > 1e-5


@pytest.mark.parametrize("settings", [{"gradient_checkpointing": True}, {"chunk_size": 8}])
def test_saving_memory_does_not_change_the_run(trained, settings):
    dropout = 0.0 if "chunk_size" in settings else 0.1  # other packs draw other masks
    runs = [trained(dropout=dropout, **each)[0].embed(["abcd efgh"]) for each in ({}, settings)]
    np.testing.assert_allclose(*runs, atol=1e-4)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.cuda)])
def test_mixed_precision_learns(trained, graph_folder, device, precision):
    options = {"validation": read(graph_folder).linking(Split())}
    settings = {"precision": precision, "max_steps": 60, "epochs": 9, "learning_rate": 3e-3}
    scores = trained(device=device, fit_with=options, **settings)[1].validation
    assert scores.best_mrr > scores.base_mrr + 0.1


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_every_method_at_once_on_a_gpu(trained, make_masked_model, everything, precision):
    model = make_masked_model("bert")
    settings = everything | {"mlm_weight": 0.1, "max_steps": 24, "cuda_graphs": True}
    first, last = (
        trained(model, device="cuda", precision=precision, **settings | more)[1].final_loss
        for more in ({"learning_rate": 1e-9}, {})
    )
    assert last < first


def test_bare_texts_spread_out_and_a_seed_repeats_the_run(trained, tiny_model, graph_folder):
    lines = read(graph_folder).documents()
    texts, examples = list(lines.values()), Texts("t", lines).examples(Split())
    (first, run), (second, _) = (
        trained(data=examples, max_steps=27, learning_rate=3e-3) for _ in range(2)
    )
    assert run.config.dropout == 0.1
    assert torch.equal(weights_of(first), weights_of(second))
    before = measure_geometry(Encoder.load(tiny_model).embed(texts))
    assert measure_geometry(first.embed(texts)).uniformity < before.uniformity - 0.2


def test_a_curriculum_unfreezes_from_the_top(tiny_model, examples):
    encoder, base = (Encoder.load(tiny_model, CPU) for _ in range(2))
    parts = ("embeddings.LayerNorm", "encoder.layer.0.output.dense", "encoder.layer.1.output.dense")
    seen = []

    def note_what_has_moved(progress, note):
        now, before = (each.network.transformer.get_submodule for each in (encoder, base))
        seen.append(tuple(not torch.equal(now(part).weight, before(part).weight) for part in parts))

    config = TrainConfig(curriculum=True, batch_size=32, max_steps=6)
    fit(encoder, examples, config, on_progress=note_what_has_moved)
    assert list(dict.fromkeys(seen)) == [(0, 0, 0), (0, 0, 1), (1, 1, 1)]


def test_the_weights_that_validate_best_are_kept(trained, graph_folder, monkeypatch):
    ranks, seen = iter([4, 3, 1, 2]), []

    def scripted(queries, *_):
        seen.append(queries)
        return np.full(len(queries), next(ranks))

    monkeypatch.setattr(validation, "rank_answers", scripted)
    task = read(graph_folder).linking(Split())
    encoder, run = trained(max_steps=6, fit_with={"validation": task})
    assert (run.validation.base_mrr, run.validation.best_mrr) == (0.25, 1)
    assert run.validation.best_step == 4
    found = encoder.embed(task.sample(500, 1500).queries, prompt="query")
    np.testing.assert_allclose(found, seen[2], atol=1e-6)
    assert np.abs(found - seen[3]).max() > 1e-4


def test_validation_test_and_training_share_no_entity(graph_folder):
    graph = read(graph_folder)
    unseen, task = validation.set_aside(graph, TrainConfig())
    parts = task.queries, graph.linking(Split()).queries, graph.examples(unseen).anchors
    assert sum(map(len, parts)) == len(set().union(*parts)) == 300
    assert len(task.queries) >= 10
    assert validation.set_aside(graph, TrainConfig(holdout=0.0)) == (Split(0.0), None)


def test_a_run_that_ends_worse_than_its_base_says_so(tiny_model, graph_folder, tmp_path, caplog):
    settings = {"batch_size": 32, "learning_rate": 3e-3, "holdout": 0.2}
    train(graph_folder, base=tiny_model, out=tmp_path / "good", epochs=8, **settings)
    assert "WORSE" not in caplog.text + (tmp_path / "good/README.md").read_text()
    ruinous = settings | {"learning_rate": 0.9, "max_steps": 3}
    train(graph_folder, base=tmp_path / "good", out=tmp_path / "bad", **ruinous)
    assert "WORSE than its base" in caplog.text
    assert "WORSE than its base" in (tmp_path / "bad/README.md").read_text()


def test_prompts_heads_and_prototypes_are_saved(make_model, graph_folder, tmp_path):
    prompt = "```\n# <b>find: "
    run = train(
        graph_folder,
        base=make_model(),
        out=tmp_path,
        query_prompt=prompt,
        document_prompt="is: ",
        dimension_gate=True,
        prototypes=5,
        precision="fp32",
        max_steps=4,
    )
    encoder, prototypes = Encoder.load(tmp_path), NamedPrototypes.load(tmp_path)
    assert [encoder.tokenizer.prefix(name) for name in ("query", None)] == [prompt, "is: "]
    task = validation.set_aside(read(graph_folder), run.config)[1]
    found = score(task, encoder.embed, lambda texts: encoder.embed(texts, prompt="query"))
    assert found.linking.mrr == pytest.approx(run.validation.best_mrr, abs=0.01)
    assert prototypes.name(encoder.embed(prototypes.names)) == prototypes.names
    assert len(set(prototypes.names)) == 5
    card = (tmp_path / "README.md").read_text()
    assert f'\n      "query_prompt": {json.dumps(prompt)}' in card
    assert "300 entities" in card
    assert str(graph_folder) not in card


@pytest.mark.parametrize(
    ("pairs", "settings", "message"),
    [
        ([("a", "b"), ("c", "d")], {"max_length": 97}, "max_length=97 exceeds the 96 tokens"),
        ([("a", "a"), ("b", "b")], {"dropout": 0.0}, "nothing to learn from"),
        ([("a", "b"), ("a", "c")], {}, "none is a negative"),
        ([("a", "b"), ("c", "d")], {"negatives": "explicit"}, "needs negatives"),
        ([("a", "b"), ("c", "d")], {"matryoshka": [33]}, "gives 32 dimensions"),
        ([("a", "b"), ("c", "d")], {"prototypes": 3}, "exceeds the 2 distinct"),
    ],
)
def test_runs_that_cannot_work_are_refused(trained, pairs, settings, message):
    examples = Pairs("p", [Pair(*pair) for pair in pairs]).examples(Split(0.0))
    with pytest.raises(ValueError, match=message):
        trained(data=examples, **settings)


def test_a_non_finite_loss_stops_the_run_and_reaches_no_checkpoint(tiny_model, examples, tmp_path):
    encoder = Encoder.load(tiny_model)

    def poison(progress, note):
        if progress > 0.3:  # after step 2, in a way that only the next loss shows
            encoder.network.head.register_forward_hook(lambda _, __, vectors: vectors * torch.nan)

    config = TrainConfig(checkpoint_minutes=0.0)
    with pytest.raises(ValueError, match=r"diverged at step 3.*temperature"):
        fit(encoder, examples, config, folder=RunFolder(tmp_path), on_progress=poison)
    state = torch.load(tmp_path / "checkpoint.pt")["state"]
    assert state["schedule"]["steps_done"] == 2
    assert all(weight.isfinite().all() for weight in state["network"].values())


@pytest.mark.parametrize(
    ("losses", "cosine", "expected"),
    [
        (np.linspace(4, 1, 50), 0.1, set()),
        (np.linspace(4, 1, 50), 0.95, {"collapse"}),
        ([3] * 15 + [1] * 15 + [2] * 15, 0.1, {"swing"}),
        ([1] * 15 + [0.01] * 15 + [0.05] * 15, 0.1, set()),
        (np.linspace(4, 3.8, 50), 0.1, {"slow"}),
    ],
)
def test_health_checks_on_the_loss(losses, cosine, expected):
    health = Health(TrainConfig(batch_size=128))
    for loss in losses:
        health.watch(loss, cosine, SimpleNamespace(excluded=np.eye(2, dtype=bool)))
    health.review_progress()
    assert set(health.findings) == expected


@pytest.mark.parametrize(("on_rare", "expected"), [(0.5, {"rare"}), (0.8, set())])
def test_the_health_check_on_rare_terms(on_rare, expected):
    health = Health(TrainConfig(batch_size=128))
    health.review_rare_terms(np.repeat([on_rare, 1, 1], 30), np.arange(90.0)[::-1])
    assert set(health.findings) == expected
