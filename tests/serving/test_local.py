import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from isotrope.client import Client, ClientError
from isotrope.serving.local import LocalTriton
from isotrope.serving.scheduling import UNDER_BATCH_POLICY
from isotrope.serving.wheel import ServerError
from isotrope.workflows.serve import serve


@pytest.fixture
def copy(tiny_repository, tmp_path):
    return Path(shutil.copytree(tiny_repository, tmp_path / "my 模型 $(false) 'repo'"))


def test_it_listens_on_loopback_only(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    listening = {
        (s.laddr.ip.removeprefix("::ffff:"), s.laddr.port) for s in sockets if s.status == "LISTEN"
    }
    ports = (server.grpc_port, server.http_port, server.metrics_port)
    assert listening == {("127.0.0.1", port) for port in ports}


def test_no_thread_of_tritons_takes_anothers_core_on_waking(server):
    threads = psutil.Process(server.process.pid).threads()
    assert {os.sched_getscheduler(thread.id) for thread in threads} == {os.SCHED_BATCH}


def test_a_refused_policy_does_not_keep_triton_from_starting(tmp_path):
    (tmp_path / "chrt").symlink_to(shutil.which("false"))
    command = [*UNDER_BATCH_POLICY, shutil.which("echo"), "$(false) 'text'"]
    assert subprocess.check_output(command, env={"PATH": tmp_path}) == b"$(false) 'text'\n"


def test_its_ports_are_kept_for_it_while_it_loads(tiny_repository, monkeypatch):
    def take_port(server):
        with socket.socket() as other:
            other.bind(("127.0.0.1", server.grpc_port))

    monkeypatch.setattr(LocalTriton, "start", take_port)
    with pytest.raises(OSError, match="in use"), serve(tiny_repository):
        pass


def test_a_moved_repository_runs_its_own_code_in_any_locale_and_stops_on_an_error(
    copy, monkeypatch
):
    monkeypatch.setenv("LC_ALL", "C")
    with (copy / "embed/1/runtime/isotrope/encoder/packing.py").open("a") as file:
        file.write("\nprint('the copied code ran', flush=True)\n")
    processes = []

    def fail_while_serving():
        with serve(copy) as server, Client(server.url) as client:
            assert "the copied code ran" in server.log_file.read_text(errors="replace")
            assert client.embed_with_details(["网关🙂"], prompt="query").tokens.tolist() == [12]
            triton = psutil.Process(server.process.pid)
            processes.extend([triton, *triton.children(recursive=True)])
            raise KeyError

    with pytest.raises(KeyError):
        fail_while_serving()
    assert len(processes) == 3  # Triton and its stubs
    assert not still_running(processes)


def still_running(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(300):
        if not (processes := list(filter(running, processes))):
            break
        psutil.wait_procs(processes, timeout=0.1)
    return processes


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_no_signal_leaves_triton_behind(copy, tmp_path, number, status):
    with (copy / "embed/1/model.py").open("a") as file:  # as a stub does that outlives Triton
        file.write("import subprocess\nsubprocess.Popen(['sleep', '90'])\n")
    ports = [f"--{service}-port=0" for service in ("grpc", "http", "metrics")]
    with subprocess.Popen(
        [Path(sys.executable).with_name("isotrope"), "serve", copy, *ports],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # background jobs ignore it
    ) as command:
        assert any("Triton is ready" in line for line in command.stderr)
        children = psutil.Process(command.pid).children(recursive=True)
        regions = re.findall(r"isotrope_[0-9a-f]{16}_\S+", str([c.cmdline() for c in children]))
        command.send_signal(number)
        assert "Traceback" not in command.stderr.read()
    assert command.returncode == status
    assert not still_running(children)
    assert regions
    assert not any(Path("/dev/shm", region.strip("',")).exists() for region in regions)


def test_a_model_that_fails_its_probes_never_becomes_ready(copy):
    path = copy / "embed/1/probes.json"
    probes = json.loads(path.read_text())
    path.write_text(json.dumps(probes | {"vectors": probes["vectors"][::-1]}))
    with pytest.raises(ServerError, match="does not give its exported vectors"), serve(copy):
        pass


@pytest.mark.parametrize(
    ("name", "file"), [("python", "python"), ("onnxruntime", "onnxruntime_v1_encoder")]
)
def test_a_vector_that_is_not_finite_is_an_error(
    backends_repository, tiny_model, tmp_path, name, file
):
    for model in backends_repository.glob(f"{name}*"):
        shutil.copytree(model, tmp_path / model.name)
    vocabulary = json.loads((tiny_model / "tokenizer.json").read_bytes())["model"]["vocab"]
    graph = onnx.load(tmp_path / file / "1/model.onnx")
    table = next(t for t in graph.graph.initializer if "word_embeddings" in t.name)
    weights = onnx.numpy_helper.to_array(table).copy()
    weights[vocabulary["~"]] = np.nan
    table.CopyFrom(onnx.numpy_helper.from_array(weights, table.name))
    onnx.save(graph, tmp_path / file / "1/model.onnx")
    with serve(tmp_path) as server, Client(server.url, name) as client:
        with pytest.raises(ClientError, match="not finite"):
            client.embed(["~"])
        assert np.isfinite(client.embed(["fine"])).all()


def test_a_taken_port_is_named(tiny_repository):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with (
            pytest.raises(ServerError, match=f"--http-port {port}"),
            serve(tiny_repository, http_port=port),
        ):
            pass


def test_the_liveness_probe_notices_a_dead_stub_and_the_log_names_the_count_that_counts(copy):
    config = copy / "embed/config.pbtxt"
    config.write_text(config.read_text().replace('string_value: "2"', 'string_value: "5"'))
    with serve(copy) as server:
        log = server.log_file.read_text(errors="replace")
        assert "EXECUTION_COUNT is 5, but Triton ignores it" in log
        assert "instance_group.count, which is 2" in log
        probe = [sys.executable, copy / "embed/1/deploy/liveness.py", str(server.http_port), "2"]
        assert subprocess.run(probe).returncode == 0
        stub = psutil.Process(server.process.pid).children()[0]
        stub.kill()
        assert not still_running([stub])
        failed = subprocess.run(probe, capture_output=True, text=True)
        assert (failed.returncode, failed.stderr) == (1, "1 of 2 Python stubs are running\n")


def test_the_load_api_is_off(server):
    with (
        InferenceServerClient(server.url) as plain,
        pytest.raises(InferenceServerException, match="not allowed"),
    ):
        plain.load_model("embed")
