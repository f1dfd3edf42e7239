"""Write `formats-v1.tar.xz`: one tiny file of each stored format.

The committed archive was written by commit d038fbd and must not be regenerated. For a later
release, run this script with that release installed and give the archive a new name.
"""

import json
import os
import string
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from isotrope.encoder.model import Encoder
from isotrope.encoder.pooling import Dense, Head, Normalize
from isotrope.encoder.settings import Settings, write_settings
from isotrope.export.retuning import ActiveVersion, Tuning
from isotrope.training.checkpoints import RunFolder
from isotrope.training.prototypes import NamedPrototypes
from isotrope.workflows import embed as embed_module
from isotrope.workflows.bench import bench
from isotrope.workflows.distill import distill
from isotrope.workflows.evaluate import evaluate
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve
from isotrope.workflows.train import train
from isotrope.workflows.tune import tune

HIDDEN_SIZE = 16
TEXTS = ["", "order gateway", "订单网关", "Payment Service: charges cards", "long text " * 20]
CHECKPOINT_SETTINGS = {
    "max_steps": 4,
    "batch_size": 16,
    "checkpoint_minutes": 0.0,
    "precision": "fp32",
    "validation": 0.2,
    "mined_negatives": 1,
    "grouping": 2,
    "temperature_schedule": "learned",
    "queue_size": 16,
    "prototypes": 3,
    "matryoshka": [8],
    "dimension_gate": True,
    "layer_fusion": 2,
}


def write_graph(directory):
    rng = np.random.default_rng(0)
    lines = ["id,name,description,aliases"]
    for index in range(120):
        first, second = ("".join(rng.choice(list(string.ascii_lowercase), 4)) for _ in range(2))
        lines.append(f"{index},{first} {second},a thing,{second} {first}")
    directory.mkdir()
    (directory / "entities.csv").write_text("\n".join(lines) + "\n")


def write_base_model(directory, model_type, head):
    letters = string.ascii_lowercase
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *letters, *":订单网关"]
    pieces += [f"##{letter}" for letter in letters]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    special_tokens = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "sep", "pad", "unk")}
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens)
    wrapper.save_pretrained(directory)
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(pieces),
        hidden_size=HIDDEN_SIZE,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=64,
        initializer_range=0.1,
        pad_token_id=1,
    )
    transformer = transformers.AutoModel.from_config(config)
    for name, parameter in transformer.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.02)
    transformer.save_pretrained(directory)
    prompts = {"query": "q: ", "document": "d: "}
    write_settings(directory, Settings(head, 48, prompts=prompts), HIDDEN_SIZE)


def write_models():
    write_base_model(Path("base"), "bert", Head(["mean"]))
    write_base_model(Path("roberta"), "xlm-roberta", Head(["cls"], include_prompt=False))
    layers = [Dense(2 * HIDDEN_SIZE, 12, True, torch.nn.Tanh()), Normalize()]
    layers.append(Dense(12, 12, False, torch.nn.Identity()))
    write_base_model(Path("dense"), "bert", Head(["max", "mean"], layers=layers))
    encoder = Encoder.load("dense").with_heads(character_fusion=True)
    # Zeros compress. Rows 0 to 127 cover ASCII.
    encoder.network.own_heads.character_fusion.embedding.weight.data[128:] = 0
    encoder.save(Path("dense"))
    train("graph", base="dense", out="trained", **CHECKPOINT_SETTINGS)
    distill("graph", teacher="base", out="student", layers=1, max_steps=2)
    evaluate("trained", "graph", against="base", json="evaluate.json")


def write_checkpoint():
    """Interrupt a run after its second checkpoint. Returns the uninterrupted run's final loss."""
    save = RunFolder.save

    def save_and_interrupt(self, identity, state):
        save(self, identity, state)
        if state["schedule"]["steps_done"] == 2:
            raise KeyboardInterrupt

    with mock.patch.object(RunFolder, "save", save_and_interrupt), suppress(KeyboardInterrupt):
        train("graph", base="base", out="resumed", **CHECKPOINT_SETTINGS)
    with tempfile.TemporaryDirectory() as scratch:
        return train("graph", base="base", out=f"{scratch}/model", **CHECKPOINT_SETTINGS).final_loss


def write_repository():
    """Returns the source model directory of each served model."""
    exports = {
        "embed": ("base", {"gateway": True, "container": "24.10", "image": "team/embed"}),
        "heads": ("trained", {"max_windows": 2}),
        "onnx": ("base", {"backend": "onnxruntime"}),
        "torchscript": ("base", {"backend": "pytorch"}),
        "traced": ("trained", {"target": "t4", "precision": "fp32"}),
        "fused": ("base", {"target": "l4", "precision": "fp16"}),
        "fused-cls": ("roberta", {"target": "l4", "precision": "fp32"}),
        "fused-fp8": ("base", {"target": "l4", "precision": "fp8", "calibration": "graph"}),
    }
    for name, (model, options) in exports.items():
        export(model, out="gpu" if "target" in options else "cpu", name=name, **options)
    with tempfile.TemporaryDirectory() as scratch:
        ActiveVersion(Path("cpu/embed"), Path(scratch)).install(Tuning(2, 100, "onnxruntime", 512))
    return {name: model for name, (model, _) in exports.items()}


def write_vector_files():
    with serve("cpu") as server:
        for name in ("vectors.parquet", "vectors.npy"):
            embed_module.embed("graph", url=server.url, out=name, model="heads", prompt="document")
        interruption = mock.patch.object(embed_module, "checksum", side_effect=KeyboardInterrupt)
        with interruption, suppress(KeyboardInterrupt):
            embed_module.embed("graph", url=server.url, out="resumed.npy")
        bench(url=server.url, texts="graph", seconds=0.2, rounds=1, json="bench.json")
    with tempfile.TemporaryDirectory() as scratch:
        export("base", out=scratch)
        tune(scratch, texts="graph", seconds=0.2, p99_ms=5000, json="tune.json")


def clean_member(member):
    if "__pycache__" in member.name:
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    archive_path = Path(sys.argv[1]).resolve()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        write_graph(Path("graph"))
        write_models()
        vectors = {name: Encoder.load(name).embed(TEXTS) for name in ("base", "trained", "student")}
        expected = {
            "texts": TEXTS,
            "vectors": {name: rows.tolist() for name, rows in vectors.items()},
            "prototype_names": NamedPrototypes.load("trained").name(vectors["trained"]),
            "checkpoint_settings": CHECKPOINT_SETTINGS,
            "final_loss": write_checkpoint(),
            "source_models": write_repository(),
        }
        write_vector_files()
        Path("expected.json").write_text(json.dumps(expected))
        with tarfile.open(archive_path, "w:xz") as archive:
            archive.add(".", filter=clean_member)


if __name__ == "__main__":
    main()
