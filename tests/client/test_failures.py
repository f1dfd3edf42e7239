"""Real Tritons that are killed, swamped and locked."""

import re
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
import trustme

from isotrope import client as sdk
from isotrope.serving.local import local_triton
from isotrope.workflows.cli import main

TEXTS = [f"text {n}" for n in range(200)]


@contextmanager
def disposable(repository, **options):
    with local_triton(repository, **options) as server:
        try:
            yield server
        finally:
            server.process.kill()  # a drain takes seconds


def both_urls(server):
    return server.url, f"http://127.0.0.1:{server.http_port}"


@contextmanager
def under_load(expected, *clients):
    """Yields a function that waits for further calls. On exit, none has failed or been wrong."""
    stop, done = threading.Event(), [0] * 2 * len(clients)

    def call(number):
        while not stop.is_set():
            rows = np.random.default_rng(done[number]).permutation(len(TEXTS))[
                : 1 + 99 * (number % 2)
            ]
            vectors = clients[number // 2].embed([TEXTS[row] for row in rows])
            assert (vectors * expected[rows]).sum(axis=1).min() > 0.9999
            done[number] += 1

    def some_calls():
        goal = np.add(done, 3)
        while (done < goal).any() and not any(caller.done() for caller in callers):
            time.sleep(0.01)

    with ThreadPoolExecutor(len(done)) as pool:
        callers = [pool.submit(call, number) for number in range(len(done))]
        try:
            some_calls()
            yield some_calls
            some_calls()
        finally:
            stop.set()
        for caller in callers:
            caller.result()


def test_killing_one_of_two_replicas_loses_no_call(server, client, tiny_repository):
    with disposable(tiny_repository) as other, ExitStack() as stack:
        pairs = zip(both_urls(server), both_urls(other), strict=True)
        clients = [stack.enter_context(sdk.Client(urls)) for urls in pairs]
        with under_load(client.embed(TEXTS), *clients), sdk.Client(other.url) as watcher:
            while not watcher.statistics().texts > 200:
                time.sleep(0.01)
            other.process.kill()


def test_a_dead_stub_or_server_is_restarted_and_callers_ride_it_out(client, tiny_repository):
    seen = []
    with (
        local_triton(tiny_repository) as server,
        ThreadPoolExecutor() as pool,
        ExitStack() as stack,
    ):
        watching = pool.submit(server.wait)
        stack.callback(lambda: server.process.terminate())
        clients = [stack.enter_context(sdk.Client(url)) for url in both_urls(server)]
        with under_load(client.embed(TEXTS), *clients) as some_calls:
            for victim in (-1, 0):
                process = psutil.Process(server.process.pid)
                seen += (family := [process, *process.children()])
                regions = re.findall(r"isotrope_[0-9a-f]{16}_[\w-]+", str(family[-1].cmdline()))
                family[victim].kill()
                while server.process.pid == process.pid and not watching.done():
                    time.sleep(0.05)
                some_calls()
                assert regions
                assert not any(Path("/dev/shm", region).exists() for region in regions)
    assert watching.result() is None
    assert [p for p in seen if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []


def test_a_full_queue_gives_a_typed_error_while_bulk_waits(holdable):
    repository, held = holdable
    config = repository / "embed/config.pbtxt"
    shrunk = config.read_text().replace("max_queue_size: 1024", "max_queue_size: 2")
    config.write_text(shrunk)
    with disposable(repository) as server, ThreadPoolExecutor(40) as pool:
        for url in both_urls(server):
            with sdk.Client(url) as client:
                client.embed(["a"])
                with held():
                    bulk = pool.submit(client.embed, [str(n) for n in range(999)], priority="bulk")
                    calls = [pool.submit(client.embed, TEXTS[:64]) for _ in range(30)]
                    refused = next(as_completed(calls)).exception()
                assert type(refused) is sdk.OverloadedError
                assert {type(call.exception()) for call in calls} == {type(None), type(refused)}
                assert len(bulk.result()) == 999
                assert len(client.embed(["a"])) == 1


def test_a_huge_text_fails_only_its_sender(server, client):
    def send(text):
        given = triton.InferInput("text", [1, 1], "BYTES")
        return plain.infer("embed", [given.set_data_from_numpy(np.array([[text]], dtype=object))])

    with triton.InferenceServerClient(server.url) as plain, under_load(client.embed(TEXTS), client):
        with pytest.raises(triton.InferenceServerException, match="the limit is 16,777,216"):
            send(b"a " * 25_000_000)
        assert send(b"w" * 2**24).as_numpy("truncated").all()


@contextmanager
def tls_proxy(port, context):
    def relay(source, target):
        with suppress(OSError):
            while chunk := source.recv(2**16):
                target.sendall(chunk)

    def serve():
        with suppress(OSError):
            while True:
                raw = stack.enter_context(listener.accept()[0])
                with suppress(OSError):
                    outer = stack.enter_context(context.wrap_socket(raw, server_side=True))
                    inner = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                    for ends in ((outer, inner), (inner, outer)):
                        threading.Thread(target=relay, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


def test_mutual_tls_and_auth_headers(tiny_repository, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    issued = authority.issue_cert("127.0.0.1")
    ca, certificate, key, secret = (tmp_path / name for name in ("ca", "cert", "key", "secret"))
    pems = authority.cert_pem, issued.cert_chain_pems[0], issued.private_key_pem
    for pem, path in zip(pems, (ca, certificate, key), strict=True):
        pem.write_to_path(path)
    issued.configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    flags = [
        *("--grpc-use-ssl-mutual=true", f"--grpc-root-cert={ca}"),
        *(f"--grpc-server-cert={certificate}", f"--grpc-server-key={key}"),
        *("--grpc-restricted-protocol=inference:k=v", "--http-restricted-api=inference:k=v"),
    ]
    tls = sdk.Tls(ca, certificate, key)
    with (
        disposable(tiny_repository, flags=flags) as server,
        tls_proxy(server.http_port, context) as port,
    ):
        ways = {f"grpcs://{server.url}": "Triton-Grpc-Protocol-K", f"https://127.0.0.1:{port}": "k"}
        for url, header in ways.items():
            with sdk.Client(url, tls=tls, headers={header: "v"}) as client:
                assert client.embed(["a"]).shape == (1, 32)
            with sdk.Client(url, tls=tls) as client, pytest.raises(sdk.AuthenticationError):
                client.embed(["a"])
            for lacking in (sdk.Tls(ca), sdk.Tls(None, certificate, key)):
                options = {"tls": lacking, "headers": {header: "v"}, "connect_timeout_s": 0}
                with sdk.Client(url, **options) as client, pytest.raises(sdk.UnavailableError):
                    client.embed(["a"])
            secret.write_text("v\n")
            typed = f"--tls-ca {ca} --tls-certificate {certificate} --tls-key {key} --url {url}"
            assert (
                main(
                    ["verify", str(tiny_repository), *typed.split(), f"--header={header}=@{secret}"]
                )
                == 0
            )
