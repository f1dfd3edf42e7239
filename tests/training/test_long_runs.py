"""Runs that are killed, resumed and spread over processes."""

import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from isotrope.training import checkpoints
from isotrope.workflows.distill import distill
from isotrope.workflows.train import train

# The child's code is text, because this file cannot be imported by name.
KILLED = """
import os, signal, torch
from isotrope.workflows.train import train
save = torch.save
def die_while_saving(stored, file):
    if stored["state"]["schedule"]["steps_done"] == 12:
        file.write(b"half a checkpoint")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    save(stored, file)
torch.save = die_while_saving
train(**arguments)
"""
RANK = """
import torch
torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
command(**arguments)
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def start():
    """Children fork from one process that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["isotrope.workflows.train", "transformers.models.bert.modeling_bert"]
    )
    children = []

    def start_child(code, **names):
        children.append(context.Process(target=exec, args=(code, names)))
        children[-1].start()
        return children[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield start_child
    for child in children:
        child.kill()


def status_of(child):
    child.join(120)
    return child.exitcode


def two_ranks(start, command, arguments, folder):
    shared = {"command": command, "arguments": arguments, "store": folder / "store"}
    return [start(RANK, **shared, rank=rank) for rank in range(2)]


def logged(out, name):
    lines = map(json.loads, Path(out, "logs/log.jsonl").read_text().splitlines())
    return [(line["step"], line[name]) for line in lines if name in line]


@pytest.fixture
def arguments(tiny_model, graph_folder, everything):
    usual = {"batch_size": 32, "learning_rate": 1e-3, "precision": "fp32"}
    return {"data": graph_folder, "base": tiny_model, **usual, **everything}


def test_a_run_killed_in_its_second_epoch_resumes_to_the_same_weights(
    start, arguments, tmp_path, caplog
):
    arguments |= {"dropout": 0.1, "checkpoint_minutes": 0.0}
    out, whole = tmp_path / "resumed", tmp_path / "whole"
    child = start(KILLED, arguments=arguments | {"out": out})
    assert 12 < train(**arguments, out=whole).steps * 2 / 3 < 24
    assert status_of(child) == -signal.SIGKILL
    assert not out.exists()

    with pytest.raises(FileExistsError, match="differs in its setting seed; pass --overwrite"):
        train(**arguments, out=out, seed=1)
    with caplog.at_level("INFO"):
        train(**arguments, out=out)
    assert "Resuming after step 11" in caplog.text
    for file in ("model.safetensors", "isotrope_heads/model.safetensors", "prototypes.json"):
        assert (out / file).read_bytes() == (whole / file).read_bytes()
    for name in ("loss", "validation_mrr"):
        assert logged(out, name) == logged(whole, name)
    board = EventAccumulator(str(out / "logs")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("loss")] == logged(whole, "loss")
    assert {path.name for path in tmp_path.iterdir()} == {"resumed", "whole"}


@pytest.mark.parametrize("chunk_size", [None, 5])
def test_two_ranks_give_one_ranks_update(start, arguments, tmp_path, chunk_size):
    arguments |= {"batch_size": 33, "max_steps": 6}
    shared = arguments | {"out": tmp_path / "two", "chunk_size": chunk_size}
    children = two_ranks(start, train, shared, tmp_path)
    train(**arguments, out=tmp_path / "one")
    assert list(map(status_of, children)) == [0, 0]
    for name in ("loss", "gradient_norm"):  # AdamW would hide a gradient of the wrong scale
        one, two = (dict(logged(tmp_path / out, name)) for out in ("one", "two"))
        assert two == pytest.approx(one, rel=1e-3)
    base, one, two = (
        load_file(folder / "model.safetensors")
        for folder in (arguments["base"], tmp_path / "one", tmp_path / "two")
    )
    matrices = [name for name in base if base[name].ndim > 1]
    update, error = (torch.cat([(x[n] - one[n]).flatten() for n in matrices]) for x in (base, two))
    assert error.norm() < 1e-3 * update.norm()


def test_two_ranks_distil_as_one_does(start, tiny_model, graph_folder, tmp_path):
    arguments = {"data": graph_folder, "teacher": tiny_model, "max_steps": 6}
    children = two_ranks(start, distill, arguments | {"out": tmp_path / "two"}, tmp_path)
    distill(**arguments, out=tmp_path / "one")
    assert list(map(status_of, children)) == [0, 0]
    for name in ("imitation", "pairs", "gradient_norm"):
        one, two = (dict(logged(tmp_path / out, name)) for out in ("one", "two"))
        assert len(one) == 6
        assert two == pytest.approx(one, rel=0.05)  # it may run in bf16


def test_a_run_folder_serves_one_run_and_spares_other_files(tmp_path):
    with checkpoints.run_folder(tmp_path / "out", False) as folder:
        folder.save({}, {"step": 1})
        with pytest.raises(FileExistsError, match="another run is training"):
            checkpoints.run_folder(tmp_path / "out", True).__enter__()
        assert folder.load({}) == {"step": 1}
        os.truncate(folder.path / "checkpoint.pt", 100)
        with pytest.raises(FileExistsError, match="cannot be read"):
            folder.load({})
        (folder.path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"holds notes\.txt"):
        checkpoints.run_folder(tmp_path / "out", True).__enter__()
