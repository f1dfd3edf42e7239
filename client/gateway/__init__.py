"""OpenAI's embeddings API in front of Triton."""
