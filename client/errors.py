"""What the SDK raises."""


class ClientError(Exception):
    """Any failure of a call."""


class InvalidInputError(ClientError, ValueError):
    """A text, prompt or setting that can never work as it is."""


class AuthenticationError(ClientError):
    """The server, or a proxy before it, does not accept this client's headers."""


class ModelNotFoundError(ClientError):
    """The server has no embedding model of this name."""


class UnavailableError(ClientError):
    """The server cannot be reached, or cannot take the request now."""


class OverloadedError(UnavailableError):
    """The server's queue is full, or the request waited too long in it."""


class DeadlineError(ClientError, TimeoutError):
    """A request was not answered in time."""


class SpaceMismatchError(ClientError):
    """The server's vectors are not comparable with those that this client holds to."""


class TooManyTextsError(InvalidInputError):
    """A replica or a new version takes smaller requests than the one that the client asked."""


# Triton's status codes differ between calls and releases, so its words come first.
_BY_WORDS = {
    "Request for unknown model": ModelNotFoundError,
    "batch-size must be <=": TooManyTextsError,
    "Exceeds maximum queue size": OverloadedError,
    "Request timeout expired": OverloadedError,
    "is restricted, expecting header": AuthenticationError,
    "is not healthy": UnavailableError,  # a dead Python stub
    "Failed to obtain the health mutex": UnavailableError,
}
_BY_STATUS: dict[type[ClientError], tuple[str | int, ...]] = {
    InvalidInputError: ("INVALID_ARGUMENT", 400, 413),
    AuthenticationError: ("UNAUTHENTICATED", "PERMISSION_DENIED", 401, 403),
    ModelNotFoundError: ("NOT_FOUND", 404),
    OverloadedError: ("RESOURCE_EXHAUSTED", 429),
    UnavailableError: ("UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED", 502, 503, 504),
}


def error_for(url: str, status: str | int, details: str) -> ClientError:
    """From the name of a gRPC status, or an HTTP status."""
    kinds = [kind for words, kind in _BY_WORDS.items() if words in details]
    kinds += [kind for kind, statuses in _BY_STATUS.items() if status in statuses]
    return (kinds or [ClientError])[0](f"{url}: {details[:500]}")
