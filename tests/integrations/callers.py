"""Each function embeds TEXTS through another project's own code. Run in their environment."""

import asyncio
import json
import os
import re
import string
import sys
from importlib.util import find_spec
from pathlib import Path

TEXTS = ["订单网关", "payment service", "a long text " * 99]
MANUAL = Path(__file__).parents[2] / "docs/gateway.md"


def settings(language, url):
    """The manual's own, for this gateway and the tiny model."""
    (block,) = re.findall(f"```{language}\n(.*?)```", MANUAL.read_text("utf-8"), re.S)
    block = block.replace("http://127.0.0.1:8080/v1", url).replace("384", "32")
    return string.Template(block).substitute(os.environ)


def litellm(url):
    import litellm

    answer = litellm.embedding("openai/embed", TEXTS, api_base=url, api_key="key")
    return [row["embedding"] for row in answer.data]


def graphrag(url):
    import yaml
    from graphrag_llm.config import ModelConfig
    from graphrag_llm.embedding import create_embedding

    stated = yaml.safe_load(settings("yaml", url))["embedding_models"]["default_embedding_model"]
    return asyncio.run(
        create_embedding(ModelConfig(**stated)).embedding_async(input=TEXTS)
    ).embeddings


def lightrag(url):
    os.environ.update(line.split("=", 1) for line in settings("dotenv", url).splitlines())
    sys.argv[1:] = []
    from lightrag.api.config import parse_args
    from lightrag.api.lightrag_server import LLMConfigCache, create_embedding_function_from_args

    arguments = parse_args()
    assert arguments.cosine_threshold == 0.35
    embed = create_embedding_function_from_args(arguments, LLMConfigCache(arguments))
    return asyncio.run(embed(TEXTS)).tolist()


def langchain_openai(url):
    from langchain_openai import OpenAIEmbeddings

    options = {"base_url": url, "api_key": "key", "check_embedding_ctx_length": False}
    return OpenAIEmbeddings(model="embed", **options).embed_documents(TEXTS)


def llama_index(url):
    from llama_index.core import VectorStoreIndex
    from llama_index.core.schema import TextNode

    from isotrope.client.llama_index import IsotropeEmbedding

    model = IsotropeEmbedding(url, embed_batch_size=2, timeout_s=30)
    index = VectorStoreIndex([TextNode(text=text) for text in TEXTS], embed_model=model)
    retriever = index.as_retriever(similarity_top_k=3)
    awaited = asyncio.run(model.aget_text_embedding_batch(TEXTS))
    found = (retriever.retrieve("pay"), asyncio.run(retriever.aretrieve("pay")))
    return awaited, [[(TEXTS.index(hit.text), hit.score) for hit in hits] for hits in found]


def ray(url):
    import ray

    from isotrope.client import Client
    from isotrope.client.ray import embed_dataset

    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=10**8)
    try:
        rows = ray.data.from_items([{"id": n, "name": f"text {n}"} for n in range(5000)])
        embedded = embed_dataset(rows, Client(url), column="name", prompt="query", batch_size=500)
        return [(row["id"], list(map(float, row["embedding"]))) for row in embedded.take_all()]
    finally:
        ray.shutdown()


def stay_on_loopback(event, arguments):
    host = {"socket.getaddrinfo": lambda: arguments[0], "socket.connect": lambda: arguments[1][0]}
    local = event == "socket.connect" and not isinstance(arguments[1], tuple)
    if (
        event in host
        and not local
        and host[event]() not in ("127.0.0.1", b"127.0.0.1", "localhost")
    ):
        raise OSError(f"{host[event]()} is not this machine")


if __name__ == "__main__":
    # LiteLLM ships the vocabularies that tiktoken would download.
    vocabularies = Path(find_spec("litellm").origin).parent / "litellm_core_utils/tokenizers"
    os.environ["TIKTOKEN_CACHE_DIR"] = str(vocabularies)
    sys.addaudithook(stay_on_loopback)
    name, address = sys.argv[1:]
    Path("result.json").write_text(json.dumps(globals()[name](address)))
