"""Sending one of tritonclient's messages, over gRPC or HTTP, without waiting for the answer."""

import json
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

import grpc
from google.protobuf import json_format
from tritonclient.grpc import service_pb2, service_pb2_grpc

from isotrope.client.endpoints import Endpoint
from isotrope.client.errors import ClientError, UnavailableError, error_for
from isotrope.client.wire import Outputs, parse_infer_response

Done = Callable[[Any], object]  # takes the reply (`Outputs`, to inference) or a ClientError

_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+")
# A gRPC deadline cancels the request, and that can crash Triton. So the caller stops waiting
# first, and the request is left this much longer to end by itself.
_LINGER_S = 120
_CLOSING_GRACE_S = 5.0
_HTTP_CONNECTIONS = 64
_JSON_LENGTH = "inference-header-content-length"


class Transport(Protocol):
    def send(self, method: str, request: Any, timeout_s: float, done: Done) -> None: ...

    def close(self) -> None: ...


def connect(endpoint: Endpoint, most_connections: int = _HTTP_CONNECTIONS) -> Transport:
    return _Grpc(endpoint) if endpoint.protocol == "grpc" else _Http(endpoint, most_connections)


def let_requests_end(in_flight: Callable[[], object], most_s: float = _CLOSING_GRACE_S) -> None:
    """Before closing, which cancels them, since that can crash Triton."""
    deadline = time.monotonic() + min(_CLOSING_GRACE_S, most_s)
    while in_flight() and time.monotonic() < deadline:
        time.sleep(0.005)


class _Grpc:
    """One channel serves threads and any number of event loops, which `grpc.aio`'s would not."""

    def __init__(self, endpoint: Endpoint) -> None:
        options = {
            "grpc.max_receive_message_length": -1,
            # An http_proxy in the environment would otherwise be sent texts meant for this machine.
            "grpc.enable_http_proxy": int(not _LOOPBACK.fullmatch(endpoint.address)),
            "grpc.use_local_subchannel_pool": 1,  # or a forked child would use its parent's socket
            "grpc.initial_reconnect_backoff_ms": 100,
            "grpc.max_reconnect_backoff_ms": 1000,
        }
        if tls := endpoint.tls:
            pems = (file and Path(file).read_bytes() for file in (tls.ca, tls.key, tls.certificate))
            credentials = grpc.ssl_channel_credentials(*pems)
            self._channel = grpc.secure_channel(endpoint.address, credentials, [*options.items()])
        else:
            self._channel = grpc.insecure_channel(endpoint.address, [*options.items()])
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
        self._stub.ModelInfer = self._channel.unary_unary(
            "/inference.GRPCInferenceService/ModelInfer",
            service_pb2.ModelInferRequest.SerializeToString,
            parse_infer_response,
        )
        self._url, self._metadata = endpoint.url, tuple(endpoint.headers.items())
        self._unfinished: set[Any] = set()  # gRPC cancels a call that nothing refers to

    def send(self, method: str, request: Any, timeout_s: float, done: Done) -> None:
        def finished(call: Any) -> None:
            self._unfinished.discard(call)
            done(call.result() if call.code() == grpc.StatusCode.OK else self._error(call))

        start = getattr(self._stub, method).future
        try:
            call = start(request, timeout=timeout_s + _LINGER_S, metadata=self._metadata)
        except ValueError as closed:  # by another thread
            done(UnavailableError(f"{self._url}: {closed}"))
            return
        self._unfinished.add(call)
        call.add_done_callback(finished)

    def close(self) -> None:
        self._channel.close()

    def _error(self, call: Any) -> ClientError:
        details = call.details() or ""
        if "failed to connect" in details:
            details = f"no Triton answers gRPC here ({details.rpartition('last error: ')[2]})"
        return error_for(self._url, call.code().name, details)


class _Http:
    """KServe's protocol with binary tensors. tritonclient's own belongs to a single thread."""

    def __init__(self, endpoint: Endpoint, most_connections: int) -> None:
        import urllib3

        self._endpoint, self._failure = endpoint, urllib3.exceptions.HTTPError
        options: dict[str, Any] = {}
        if tls := endpoint.tls:
            files = {"ca_certs": tls.ca, "cert_file": tls.certificate, "key_file": tls.key}
            options = {name: str(Path(file).resolve(True)) for name, file in files.items() if file}
        self._pool = urllib3.connection_from_url(
            f"{'https' if tls else 'http'}://{endpoint.address}",
            maxsize=most_connections,
            retries=False,  # and no redirects, which would take the headers elsewhere
            **options,
        )
        self._threads = ThreadPoolExecutor(most_connections, "isotrope-http")

    def send(self, method: str, request: Any, timeout_s: float, done: Done) -> None:
        deadline = time.monotonic() + timeout_s

        def exchange() -> None:
            try:
                if (left_s := deadline - time.monotonic()) <= 0:
                    raise UnavailableError(f"{url}: no connection came free")
                done(getattr(self, method)(request, left_s + 1))
            except ClientError as error:
                done(error)
            except self._failure as error:
                done(UnavailableError(f"{url}: no Triton answers HTTP here ({error})"))
            except (ValueError, LookupError, TypeError, json_format.ParseError) as error:
                done(ClientError(f"{url}: the answer is not Triton's ({error})"))

        url = self._endpoint.url
        try:
            self._threads.submit(exchange)
        except RuntimeError as closed:  # by another thread
            done(UnavailableError(f"{url}: {closed}"))

    def close(self) -> None:
        self._threads.shutdown(wait=False)
        self._pool.close()

    def ModelConfig(self, request: Any, timeout_s: float) -> Any:
        config = json.loads(self._ask(request.name, "config", timeout_s).data)
        return json_format.ParseDict({"config": config}, service_pb2.ModelConfigResponse(), True)

    def ModelStatistics(self, request: Any, timeout_s: float) -> Any:
        counts = json.loads(self._ask(request.name, "stats", timeout_s).data)
        return json_format.ParseDict(counts, service_pb2.ModelStatisticsResponse(), True)

    def ModelInfer(self, request: Any, timeout_s: float) -> Outputs:
        contents = list(request.raw_input_contents)
        inputs = [
            {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
            | {"parameters": {"binary_data_size": len(content)}}
            for tensor, content in zip(request.inputs, contents, strict=True)
        ]
        parameters = {name: value.int64_param for name, value in request.parameters.items()}
        fields = {"inputs": inputs, "parameters": parameters | {"binary_data_output": True}}
        head = json.dumps(fields).encode()
        body, length = b"".join([head, *contents]), {_JSON_LENGTH: str(len(head))}
        answer = self._ask(request.model_name, "infer", timeout_s, body, length)
        outputs = {}
        start = int(answer.headers[_JSON_LENGTH])
        for output in json.loads(answer.data[:start])["outputs"]:
            end = start + output["parameters"]["binary_data_size"]
            outputs[output["name"]] = memoryview(answer.data)[start:end]
            start = end
        return outputs

    def _ask(
        self,
        model: str,
        action: str,
        timeout_s: float,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
    ) -> Any:
        answer = self._pool.urlopen(
            "POST" if body else "GET",
            f"{self._endpoint.path}/v2/models/{quote(model, safe='')}/{action}",
            body,
            self._endpoint.headers | (headers or {}),
            timeout=timeout_s,
            redirect=False,
        )
        if answer.status != 200:
            details = answer.data.decode(errors="replace") or f"HTTP {answer.status}"
            raise error_for(self._endpoint.url, answer.status, details)
        return answer
