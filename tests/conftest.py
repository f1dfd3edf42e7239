"""Tiny random models, a small graph, and one real Triton for the whole run."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import csv
import fcntl
import json
import logging
import random
import shutil
import string
from contextlib import contextmanager
from functools import cache
from itertools import pairwise

import pytest
import torch
import transformers
from hypothesis import settings
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from isotrope.client import Client
from isotrope.encoder.pooling import Dense, Head
from isotrope.encoder.settings import Settings, write_settings
from isotrope.workflows.export import export
from isotrope.workflows.serve import serve

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

BACKENDS = ("python", "onnxruntime", "pytorch")
WIDTH = 32
MAX_LENGTH = 96
ARCHITECTURES = {
    "modernbert": {
        "local_attention": 16,
        "cls_token_id": 0,
        "sep_token_id": 2,
        "bos_token_id": 0,
        "eos_token_id": 2,
    },
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16},
    "qwen2": {"num_key_value_heads": 1},
    "llama": {"num_key_value_heads": 1, "head_dim": 8},
    "mistral": {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": 12},
    "gemma3_text": {
        "num_key_value_heads": 1,
        "head_dim": 24,
        "query_pre_attn_scalar": 20,
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}
PROMPTS = {"query": "查 query: ", "document": "passage: "}


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def _tokenizer(lower_case):
    """Reads ASCII letter by letter, and the few Chinese characters that the tests use."""
    letters = string.ascii_letters + string.digits
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *letters, *string.punctuation, *"查订单网关"]
    vocabulary = {piece: i for i, piece in enumerate(pieces + [f"##{c}" for c in letters])}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lower_case)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        cls_token="[CLS]",
        sep_token="[SEP]",
        pad_token="[PAD]",
        unk_token="[UNK]",
        model_max_length=120,
    )


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    def make(
        kind="bert",
        *,
        seed=0,
        tokenizer_lower_case=True,
        spread=0.1,
        pooling="mean",
        include_prompt=True,
        dense=(),
        layers=2,
        overrides=None,
        **stated,
    ):
        folder = tmp_path_factory.mktemp(kind)
        tokenizer = _tokenizer(tokenizer_lower_case)
        defaults = {
            "vocab_size": len(tokenizer),
            "hidden_size": WIDTH,
            "num_hidden_layers": layers,
            "num_attention_heads": 2,
            "intermediate_size": 64,
            "max_position_embeddings": 128,
            "initializer_range": spread,
            "pad_token_id": 1,
        }
        values = defaults | ARCHITECTURES.get(kind, {}) | (overrides or {})
        config = transformers.AutoConfig.for_model(kind, **values)
        torch.manual_seed(seed)
        transformers.AutoModel.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        modes = pooling.split("+")
        widths = pairwise([WIDTH * len(modes), *dense])
        head = Head(modes, include_prompt, [Dense(*w, True, torch.nn.Tanh()) for w in widths])
        write_settings(folder, Settings(head, **{"max_length": MAX_LENGTH, **stated}), WIDTH)
        return folder

    return make


@pytest.fixture(scope="session")
def tiny_model(make_model):
    return make_model(prompts=PROMPTS)


@pytest.fixture(scope="session")
def edit_json():
    def edit(path, **changes):
        path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")

    return edit


@pytest.fixture(scope="session")
def reference():
    """Vectors from sentence-transformers in fp32."""
    load = cache(lambda model: SentenceTransformer(model, device="cpu"))
    return lambda model, texts, **options: load(str(model)).encode(
        texts, normalize_embeddings=True, **options
    )


@pytest.fixture(scope="session")
def awkward_texts():
    return [
        "",
        " ",
        "\t\n",
        "x",
        "🙂",
        "👩‍🔬 lab notes 🇨🇳",
        "订单网关",
        "支付服务：负责扣款、退款和对账。",
        "UPPER Case and lower",
        "  spaces around  ",
        "nul\0inside and at the end\0",
        "literal [PAD] and <pad> and [SEP] tokens",
        "ｆｕｌｌ　ｗｉｄｔｈ, café, café",
        "w" * 5000,
        "an over-long text " * 3000,
        "很长的中文说明，没有任何空格。" * 3000,
        " " * 50_000 + "words after a long gap",
        *("a " * count for count in (30, 93, 94, 95, 125, 126, 127, 253, 254, 255)),
    ]


@pytest.fixture(scope="session")
def graph_folder(tmp_path_factory):
    """300 made-up entities. An alias is its entity's name with the two words swapped."""
    folder = tmp_path_factory.mktemp("graph")
    choices = random.Random(0).choices

    def word():
        return "".join(choices(string.ascii_lowercase, k=4))

    with (folder / "entities.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "name", "description", "aliases"])
        for number in range(300):
            first, second = word(), word()
            writer.writerow([number, f"{first} {second}", "a kind of thing", f"{second} {first}"])
    return folder


@pytest.fixture(scope="session")
def tiny_repository(tiny_model, tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    export(tiny_model, out=repository)
    return repository


_WAIT_FOR_LOCK = """
import fcntl

class TritonPythonModel(TritonPythonModel):
    def execute(self, requests):
        with open(__file__) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
        return super().execute(requests)
"""


@pytest.fixture
def holdable(tiny_repository, tmp_path):
    """A repository, and a context in which its instances stay busy.

    SIGSTOP will not do: Triton gives up on an instance that is stopped for a second.
    """
    repository = shutil.copytree(tiny_repository, tmp_path / "holdable")
    entry = repository / "embed/1/model.py"
    entry.write_text(entry.read_text() + _WAIT_FOR_LOCK)

    @contextmanager
    def held():
        with entry.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    return repository, held


@pytest.fixture(scope="session")
def backends_repository(tiny_model, tmp_path_factory):
    """The tiny model once for each backend, under the backend's name."""
    repository = tmp_path_factory.mktemp("backends")
    for backend in BACKENDS:
        export(tiny_model, out=repository, name=backend, backend=backend)
    return repository


@pytest.fixture(scope="session")
def backends_server(backends_repository):
    with serve(backends_repository) as running:
        yield running


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def move_to_cpu():
    """Lets a repository that was made for a GPU load here."""

    def move(repository):
        for config in repository.glob("*/config.pbtxt"):
            config.write_text(config.read_text().replace("KIND_GPU", "KIND_CPU"))

    return move


@pytest.fixture(scope="session")
def server(tiny_repository):
    with serve(tiny_repository) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.url) as connected:
        yield connected


@pytest.fixture(autouse=True)
def _undo_the_command_lines_logging():
    yield
    log = logging.getLogger("isotrope")
    log.handlers, log.propagate = [], True
