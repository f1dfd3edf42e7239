"""The SDK: texts in, unit vectors out, from a model that Triton serves."""

from isotrope.client.clients import AsyncClient, Client
from isotrope.client.core import Hit
from isotrope.client.endpoints import Tls
from isotrope.client.errors import (
    AuthenticationError,
    ClientError,
    DeadlineError,
    InvalidInputError,
    ModelNotFoundError,
    OverloadedError,
    SpaceMismatchError,
    UnavailableError,
)
from isotrope.client.protocol import Embeddings, ServedModel, Statistics

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Client",
    "ClientError",
    "DeadlineError",
    "Embeddings",
    "Hit",
    "InvalidInputError",
    "ModelNotFoundError",
    "OverloadedError",
    "ServedModel",
    "SpaceMismatchError",
    "Statistics",
    "Tls",
    "UnavailableError",
]
