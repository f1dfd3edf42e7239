"""The bodies of OpenAI's embeddings API: reading a request, and writing an answer or an error."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson
import pybase64

from isotrope.client import errors
from isotrope.client.protocol import Embeddings

MAX_INPUTS = 8192
MAX_BODY_BYTES = 16 * 2**20

_TOKEN_ADVICE = (
    "input holds token ids, which belong to another model's vocabulary; send strings. "
    "In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
)
# The first that fits. The gateway's callers are not told the addresses behind it.
_FAILURES: dict[type[errors.ClientError], tuple[int, str, str]] = {
    errors.OverloadedError: (429, "overloaded", "the model is overloaded; try again shortly"),
    errors.DeadlineError: (504, "timeout", "the model did not answer in time"),
    errors.UnavailableError: (503, "unavailable", "the model's server cannot be reached"),
    errors.SpaceMismatchError: (502, "space_mismatch", "the model behind the gateway was swapped"),
    errors.ClientError: (502, "upstream_error", "the model's server failed"),
}


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: errors.ClientError) -> "ApiError":
        return cls(*next(each for kind, each in _FAILURES.items() if isinstance(error, kind)))

    def body(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return orjson.dumps({"error": fields})


@dataclass(frozen=True)
class Asked:
    texts: list[str]
    model: str
    base64: bool
    dimensions: Any  # the SDK checks it


def read_request(body: bytes | bytearray, models: Mapping[str, object]) -> Asked:
    """With no model named, it is the first of `models`."""
    try:
        fields = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise invalid(None, f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise invalid(None, "the body must be a JSON object")
    encoding = fields.get("encoding_format")
    if encoding not in (None, "float", "base64"):
        raise invalid("encoding_format", "encoding_format must be float or base64")
    model = known_model(fields.get("model") or next(iter(models)), models)
    return Asked(_texts(fields.get("input")), model, encoding == "base64", fields.get("dimensions"))


def known_model(name: object, models: Mapping[str, object]) -> str:
    if not isinstance(name, str) or name not in models:
        message = f"there is no model {str(name)[:60]!r}; there is {', '.join(models)}"
        raise ApiError(404, "model_not_found", message, "model")
    return name


def write_answer(asked: Asked, result: Embeddings) -> bytes:
    rows: Any = result.vectors
    if asked.base64:
        rows = map(pybase64.b64encode_as_string, result.vectors.astype("<f4", copy=False))
    data = [{"object": "embedding", "index": n, "embedding": row} for n, row in enumerate(rows)]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), int(result.tokens.sum()))
    fields = {"object": "list", "data": data, "model": asked.model, "usage": usage}
    return orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY)


def invalid(param: str | None, message: str) -> ApiError:
    return ApiError(400, "invalid_request", message, param)


def _texts(given: object) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list) or not texts:
        raise invalid("input", "input must be a string, or a list of one or more")
    first = texts[0][0] if texts[0] and isinstance(texts[0], list) else texts[0]
    if type(first) is int:
        raise invalid("input", _TOKEN_ADVICE)
    if len(texts) > MAX_INPUTS:
        raise invalid("input", f"input has {len(texts):,} texts; the limit is {MAX_INPUTS:,}")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise invalid("input", f"input[{index}] is not a string")
    return texts
