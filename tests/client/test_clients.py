import asyncio
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import grpc._channel
import numpy as np
import pytest

from isotrope import client as sdk

MANY = [f"{n} " + "a " * 90 for n in range(999)]


def blocking(url, texts, prompt=None, **options):
    with sdk.Client(url, **options) as client:
        return client.embed_with_details(texts, prompt=prompt)


def asynchronous(url, texts, prompt=None, **options):
    async def call():
        async with sdk.AsyncClient(url, **options) as client:
            return await client.embed_with_details(texts, prompt=prompt)

    return asyncio.run(call())


@pytest.fixture(params=[blocking, asynchronous])
def call(request):
    return request.param


@pytest.fixture(params=["grpc", "http"])
def locate(request):
    return lambda server: {"grpc": server.url, "http": f"http://127.0.0.1:{server.http_port}"}[
        request.param
    ]


@pytest.fixture
def url(locate, server):
    return locate(server)


def test_more_texts_than_the_server_takes_come_back_in_order(
    call, locate, backends_server, backend, tiny_model, reference
):
    texts = [f"{n} " * (1 + n % 9) for n in range(6 * 128 + 1)]
    vectors = call(locate(backends_server), iter(texts), model=backend).vectors
    assert (vectors.dtype, vectors.shape) == (np.float32, (len(texts), 32))
    assert (vectors * reference(tiny_model, texts)).sum(axis=1).min() >= 0.999


def test_no_texts_give_no_rows(call, server):
    assert call(server.url, []).vectors.shape == (0, 32)


def test_tokens_and_truncation_are_reported(call, locate, backends_server, backend):
    result = call(
        locate(backends_server), ["", "a " * 94, "a " * 95, "a " * 2_000_000], model=backend
    )
    assert result.tokens.tolist() == [2, 96, 96, 96]
    assert result.truncated.tolist() == [False, False, True, True]


def test_a_prompt_is_applied_by_name(call, url, tiny_model, reference):
    vector = call(url, ["pay"], "query").vectors[0]
    assert vector @ reference(tiny_model, "pay", prompt_name="query") >= 0.999
    assert vector @ reference(tiny_model, "pay") < 0.999


@pytest.mark.parametrize(
    ("texts", "options", "kind", "message"),
    [
        ("one", {}, sdk.InvalidInputError, "list of strings"),
        (["a", None], {}, sdk.InvalidInputError, r"texts\[1\] is NoneType"),
        (["a", "b", "\ud83d"], {}, sdk.InvalidInputError, r"texts\[2\] .* surrogate"),
        (["x" * (2**24 + 1)], {}, sdk.InvalidInputError, "the limit is 16,777,216"),
        (MANY, {"prompt": "q"}, sdk.InvalidInputError, "it has query, document"),
        (["a"], {"model": "other"}, sdk.ModelNotFoundError, "other"),
        (["a"], {"space": "0123"}, sdk.SpaceMismatchError, "not 0123"),
    ],
)
def test_errors_are_typed(call, url, texts, options, kind, message):
    with pytest.raises(kind, match=message):
        call(url, texts, **options)


@pytest.fixture
def started_calls(monkeypatch):
    calls, start = [], grpc._channel._UnaryUnaryMultiCallable.future

    def recorded(self, request, **options):
        call = start(self, request, **options)
        if hasattr(request, "inputs"):
            calls.append(call)
        return call

    monkeypatch.setattr(grpc._channel._UnaryUnaryMultiCallable, "future", recorded)
    return calls


def test_a_failed_call_cancels_no_request(server, started_calls):
    """Triton can crash when one is cancelled."""
    with pytest.raises(sdk.SpaceMismatchError):
        blocking(server.url, MANY, space="0123")
    assert [call.code() for call in started_calls] == [grpc.StatusCode.OK] * 8


def test_a_cancelled_task_cancels_no_request(server, started_calls):
    async def give_up():
        async with sdk.AsyncClient(server.url) as client:
            task = asyncio.create_task(client.embed(MANY))
            while not started_calls:
                await asyncio.sleep(0)
            task.cancel()
        return task.cancelled()

    assert asyncio.run(give_up())
    assert [call.code() for call in started_calls] == [grpc.StatusCode.OK] * 8


def test_a_missed_deadline_cancels_no_request(server, started_calls):
    with sdk.Client(server.url, timeout_s=2) as client:
        client.describe()
        server.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)  # the signal takes a moment
        try:
            with pytest.raises(sdk.DeadlineError):
                client.embed(["a"])
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert [call.code() for call in started_calls] == [grpc.StatusCode.OK]


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_a_server_that_is_absent_or_silent_does_not_hang_the_caller(call, scheme):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"{scheme}127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(sdk.UnavailableError, match=url):
            call(url, ["a"], connect_timeout_s=0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(sdk.DeadlineError):
        call(f"{scheme}127.0.0.1:{silent.getsockname()[1]}", ["a"], timeout_s=0.2)


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("localhost", {}, "host:port"),
        ("ftp://localhost:1", {}, "host:port"),
        ("https://me:secret@localhost", {}, "as headers"),
        ([], {}, "no server"),
        ("http://localhost", {"tls": sdk.Tls()}, "not encrypted"),
        ("localhost:1", {"headers": {"key": "secret\r\nhost: b"}}, "one line"),
        ("localhost:1", {"timeout_s": float("inf")}, "timeout_s"),
    ],
)
def test_settings_that_cannot_work_are_refused_without_their_secrets(url, options, message):
    with pytest.raises(sdk.InvalidInputError, match=message) as refusal:
        sdk.Client(url, **options)
    assert "secret" not in str(refusal.value)


def test_a_forked_child_and_a_pickled_copy_go_on_in_the_same_space(url):
    code = """if True:
        import os, pickle, signal, sys
        from isotrope.client import Client
        client = Client(sys.argv[1], timeout_s=20)
        first = client.embed(["a"])
        copy = pickle.loads(pickle.dumps(client))
        assert copy.space == client.space and (copy.embed(["a"]) * first).sum() > 0.999
        for _ in range(5):
            if not (child := os.fork()):
                signal.alarm(30)
                assert (client.embed(["a"]) * first).sum() > 0.999
                client.close()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            assert (client.embed(["a"]) * first).sum() > 0.999
    """
    done = subprocess.run([sys.executable, "-c", code, url], capture_output=True, timeout=90)
    assert done.returncode == 0, done.stderr


def test_one_async_client_serves_several_event_loops(url):
    client = sdk.AsyncClient(url)
    assert [asyncio.run(client.embed(["a"] * n)).shape for n in (1, 2)] == [(1, 32), (2, 32)]
    asyncio.run(client.close())
    with pytest.raises(sdk.ClientError, match="closed"):
        asyncio.run(client.embed(["a"]))


def test_loopback_calls_pass_no_proxy(server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.delenv("no_proxy", raising=False)
        assert len(blocking(server.url, ["a"], timeout_s=5).vectors) == 1


def test_threads_share_a_client_and_another_closes_it(url):
    client, requests = sdk.Client(url), [[f"thread {n}"] * (1 + n) for n in range(16)]
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(client.embed, requests))
        expected = client.embed([request[0] for request in requests])
        pool.submit(client.close).result()
    assert [(result @ expected.T).argmax(axis=1).tolist() for result in results] == [
        [n] * (1 + n) for n in range(16)
    ]


def test_the_sdk_imports_only_the_base_install():
    code = "import sys, isotrope.client; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "grpc" in loaded
    assert not loaded & {"torch", "transformers", "tokenizers", "pyarrow", "scipy", "tqdm"}
