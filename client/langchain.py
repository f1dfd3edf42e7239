"""Isotrope as a LangChain embedding model."""

from langchain_core.embeddings import Embeddings

from isotrope.client.retrieval import DOCUMENT, QUERY, Retriever


class IsotropeEmbeddings(Retriever, Embeddings):
    """Takes the arguments of `Client`, and `dimensions`."""

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self.embed(DOCUMENT, texts)

    def embed_query(self, text: str) -> list[float]:
        return self.embed(QUERY, [text])[0]

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        return await self.aembed(DOCUMENT, texts)

    async def aembed_query(self, text: str) -> list[float]:
        return (await self.aembed(QUERY, [text]))[0]
