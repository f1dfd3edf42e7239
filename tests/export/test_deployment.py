import ast
import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import kubernetes_validate
import psutil
import pytest
import yaml

from isotrope.export.deployment import write_deployment
from isotrope.export.options import ExportOptions
from isotrope.export.triton_config import Plan, model_configs
from isotrope.serving.scheduling import UNDER_BATCH_POLICY
from isotrope.workflows.serve import serve
from isotrope.workflows.verify import verify

CASES = {
    "cpu": {"name": "007_Embed.v2", "response_cache": True},
    "gateway": {"gateway": True},
    "v100": {"target": "v100", "name": "no", "execution_count": 5},
    "tensorrt": {"target": "h100", "backend": "onnxruntime", "tensorrt": True, "max_windows": 4},
    "pytorch": {"target": "t4", "backend": "pytorch", "image": "example.com:5000/team/embed"},
}
KUBERNETES = "1.34"


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    options, folder = ExportOptions(**CASES[request.param]), tmp_path_factory.mktemp("d") / "deploy"
    plan = Plan(options, 2, "0123456789abcdef", 384, 256, "fp16", 64)
    write_deployment(folder, plan, model_configs(plan), graph_bytes=10**8)
    return options, folder


def documents(path):
    return {document["kind"]: document for document in yaml.safe_load_all(path.read_text())}


def tool(name, *arguments):
    done = subprocess.run([Path(sys.executable).with_name(name), *arguments], capture_output=True)
    assert done.returncode == 0, done.stdout


@cache
def kserve_types():
    """The fields of each type, from the models that KServe generates out of its OpenAPI schema."""
    types = {}
    for file in Path(sys.prefix, "kserve-sdk/kserve/models").glob("v1beta1_*.py"):
        (model,) = (
            node for node in ast.parse(file.read_text()).body if isinstance(node, ast.ClassDef)
        )
        maps = {
            n.targets[0].id: ast.literal_eval(n.value)
            for n in model.body
            if isinstance(n, ast.Assign)
        }
        types[model.name] = {maps["attribute_map"][k]: v for k, v in maps["openapi_types"].items()}
    return types


def check_kserve(value, kind):
    if kind.startswith("V1beta1"):
        for key, item in value.items():
            check_kserve(item, kserve_types()[kind][key])
    else:
        simple = {"int": int, "bool": bool, "str": str, "list": list}
        assert type(value) is simple.get(kind.partition("[")[0], dict)


def test_every_file_fits_its_schema(case):
    _, folder = case
    tool("hadolint", "--failure-threshold", "warning", *folder.rglob("Dockerfile"))
    tool("check-jsonschema", "--builtin-schema", "vendor.compose-spec", folder / "compose.yaml")
    service, policy = documents(folder / "kserve.yaml").values()
    check_kserve(service, "V1beta1InferenceService")
    # The rest of a predictor is a pod, whose schema is Kubernetes' own.
    spec = {k: v for k, v in service["spec"]["predictor"].items() if not k.endswith("Replicas")}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": service["metadata"], "spec": spec}
    for resource in (*documents(folder / "kubernetes.yaml").values(), policy, pod):
        kubernetes_validate.validate(resource, KUBERNETES, strict=True)
        assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", resource["metadata"]["name"])


def test_the_schema_checks_can_fail():
    with pytest.raises(KeyError):
        check_kserve({"spec": {"predictor": {"minReplica": 1}}}, "V1beta1InferenceService")
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(
            {"apiVersion": "v1", "kind": "Service", "spec": {"port": 1}}, KUBERNETES, strict=True
        )


def test_nothing_is_exposed_and_nothing_runs_as_root(case):
    _, folder = case
    resources = documents(folder / "kubernetes.yaml")
    services = yaml.safe_load((folder / "compose.yaml").read_text())["services"].values()
    assert all(port.startswith("127.0.0.1:") for each in services for port in each["ports"])
    assert resources["Service"]["spec"]["type"] == "ClusterIP"
    template, policy = (
        resources["Deployment"]["spec"]["template"],
        resources["NetworkPolicy"]["spec"],
    )
    assert policy["podSelector"]["matchLabels"] == template["metadata"]["labels"]
    assert all(rule["from"] for rule in policy["ingress"])
    assert template["spec"]["securityContext"]["runAsNonRoot"]
    labels = documents(folder / "kserve.yaml")["InferenceService"]["metadata"]["labels"]
    assert labels["networking.kserve.io/visibility"] == "cluster-local"
    dockerfile = (folder / "Dockerfile").read_text()
    assert "USER 1000" in dockerfile
    command = json.loads(dockerfile.rpartition("CMD")[2])
    assert tuple(command[: command.index("tritonserver")]) == UNDER_BATCH_POLICY
    assert "--model-control-mode=none" in command


def test_the_files_match_the_model(case):
    options, folder = case
    resources = documents(folder / "kubernetes.yaml")
    pod = resources["Deployment"]["spec"]["template"]["spec"]
    triton, *beside = pod["containers"]
    assert [each["env"][0]["name"] for each in beside] == ["ISOTROPE_API_KEY"] * options.gateway
    assert (
        8080 in [port["port"] for port in resources["Service"]["spec"]["ports"]]
    ) == options.gateway
    assert triton["image"].endswith(":0123456789abcdef-v2")
    assert triton["resources"]["limits"].get("nvidia.com/gpu") == (
        None if options.target == "cpu" else "1"
    )
    assert triton["resources"]["requests"]["cpu"] == ("6" if options.target == "v100" else "4")
    shared = next(v["emptyDir"] for v in pod["volumes"] if v["name"] == "shm")
    largest_batch_mib = 64 // options.max_windows * 16
    assert int(shared["sizeLimit"].removesuffix("Mi")) > options.instance_count * largest_batch_mib
    assert {"PodDisruptionBudget", "HorizontalPodAutoscaler"} <= resources.keys()
    dockerfile = (folder / "Dockerfile").read_text()
    assert ("tritonserver:24.10-py3" in dockerfile) == (options.target == "v100")
    assert ("tokenizers_v1 tokenizers==1." in dockerfile) == (options.target != "v100")
    assert ("--cache-config" in dockerfile) == options.response_cache
    pins = dict(line.split("==") for line in (folder / "requirements.txt").read_text().splitlines())
    assert pins.get("torch") == ("2.5.1" if options.target == "v100" else None)
    assert ("openvino" in pins) == (options.target == "cpu")


def test_what_the_dockerfile_copies_serves_and_is_live(
    backends_repository, backend, bake, tmp_path
):
    deploy = backends_repository / backend / "1/deploy"
    models = bake(backends_repository, deploy / "Dockerfile", tmp_path)
    pod = documents(deploy / "kubernetes.yaml")["Deployment"]["spec"]["template"]["spec"]
    _, script, _, stubs = pod["containers"][0]["livenessProbe"]["exec"]["command"]
    with serve(models) as server:
        assert verify(models, url=server.url, model=backend).version == 1
        stand_ins = 0 if backend == "python" else 2  # a native backend is no Python process
        assert len(psutil.Process(server.process.pid).children()) == int(stubs) + stand_ins
        probe = [sys.executable, tmp_path / script.lstrip("/"), str(server.http_port), stubs]
        assert subprocess.run(probe).returncode == 0


def test_the_serving_code_is_fit_for_python_3_10(backends_repository):
    files = list(backends_repository.rglob("*.py"))
    assert files
    for file in files:
        ast.parse(file.read_bytes(), feature_version=(3, 10))
