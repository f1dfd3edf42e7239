"""Kubernetes and KServe resources for an image. Nothing is reachable from outside the cluster."""

from typing import Any

from isotrope.export import gateway
from isotrope.export.container import PORTS, USER, Container

Resource = dict[str, Any]

CLIENT_LABEL = "isotrope/client"  # "true" on the pods that may call a model
QUEUE_METRIC = "triton_queue_microseconds"  # mean wait of a request, from Prometheus Adapter

_MIN_REPLICAS, _MAX_REPLICAS = 2, 8
_QUEUE_TARGET_US = 20_000


def kubernetes(container: Container) -> list[Resource]:
    name = container.name
    labels = {"app.kubernetes.io/name": name}
    selector = {"matchLabels": labels}
    scrape = {"prometheus.io/scrape": "true", "prometheus.io/port": str(PORTS["metrics"])}
    pod, more_ports = _pod(container, "triton", PORTS), {}
    if container.plan.options.gateway:
        shared = {key: pod["containers"][0][key] for key in ("lifecycle", "securityContext")}
        pod["containers"].append(gateway.sidecar(container) | shared)
        more_ports = {"gateway": gateway.PORT}
    deployment = {
        # No replica count: the autoscaler owns it, and applying a new version must not reset it.
        "selector": selector,
        "strategy": {
            "type": "RollingUpdate",
            "rollingUpdate": {"maxUnavailable": 0, "maxSurge": 1},
        },
        "template": {
            "metadata": {"labels": labels, "annotations": scrape},
            "spec": pod,
        },
    }
    ports = [
        {"name": own, "port": port, "targetPort": own} for own, port in (PORTS | more_ports).items()
    ]
    wait = {"type": "AverageValue", "averageValue": str(_QUEUE_TARGET_US)}
    autoscaler = {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name},
        "minReplicas": _MIN_REPLICAS,
        "maxReplicas": _MAX_REPLICAS,
        "metrics": [{"type": "Pods", "pods": {"metric": {"name": QUEUE_METRIC}, "target": wait}}],
    }
    return [
        _resource("apps/v1", "Deployment", name, deployment),
        _resource("v1", "Service", name, {"type": "ClusterIP", "selector": labels, "ports": ports}),
        _network_policy(name, labels, *more_ports.values()),
        _resource(
            "policy/v1", "PodDisruptionBudget", name, {"maxUnavailable": 1, "selector": selector}
        ),
        _resource("autoscaling/v2", "HorizontalPodAutoscaler", name, autoscaler),
    ]


def kserve(container: Container) -> list[Resource]:
    """In raw deployment mode, which allows this pod's volumes and probes. KServe takes one port."""
    name = container.name
    pod = _pod(container, "kserve-container", {"h2c": PORTS["grpc"]})
    predictor = {"minReplicas": _MIN_REPLICAS, "maxReplicas": _MAX_REPLICAS, **pod}
    service = _resource(
        "serving.kserve.io/v1beta1", "InferenceService", name, {"predictor": predictor}
    )
    service["metadata"] |= {
        "labels": {
            f"networking.{p}/visibility": "cluster-local" for p in ("kserve.io", "knative.dev")
        },
        "annotations": {"serving.kserve.io/deploymentMode": "RawDeployment"},
    }
    pods = {"serving.kserve.io/inferenceservice": name}
    return [service, _network_policy(f"{name}-kserve", pods)]


def _resource(api: str, kind: str, name: str, spec: Resource) -> Resource:
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec}


def _pod(container: Container, name: str, ports: dict[str, int]) -> Resource:
    ready = {"httpGet": {"path": "/v2/health/ready", "port": PORTS["http"]}, "timeoutSeconds": 5}
    cores = str(container.core_count)
    limits: Resource = {"nvidia.com/gpu": "1"} if container.plan.options.hardware.gpu else {}
    if container.plan.options.runtime == "openvino":
        limits["cpu"] = cores  # the engine starts a thread for each core of its quota
    shared_memory = {"medium": "Memory", "sizeLimit": f"{container.shared_memory_mib}Mi"}
    folders = {"shm": "/dev/shm", **container.writable_folders}
    triton = {
        "name": name,
        "image": container.image,
        "ports": [{"name": own, "containerPort": port} for own, port in ports.items()],
        "resources": {
            "requests": {"cpu": cores, "memory": f"{container.memory_mib}Mi"},
            "limits": limits,
        },
        "startupProbe": ready | {"periodSeconds": 5, "failureThreshold": 360},
        "readinessProbe": ready | {"periodSeconds": 5},
        "livenessProbe": {"exec": {"command": container.liveness_command}, "timeoutSeconds": 10},
        # Lets the Service stop sending to the pod before Triton stops listening.
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "10"]}}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": own, "mountPath": path} for own, path in folders.items()],
    }
    return {
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 60,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [triton],
        "volumes": [
            {"name": own, "emptyDir": shared_memory if own == "shm" else {}} for own in folders
        ],
    }


def _network_policy(name: str, pods: dict[str, str], *more_ports: int) -> Resource:
    """Calls from labelled pods of the namespace, scrapes from `monitoring`, and no egress."""
    monitoring = {"kubernetes.io/metadata.name": "monitoring"}
    spec = {
        "podSelector": {"matchLabels": pods},
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [
            {
                "from": [{"podSelector": {"matchLabels": {CLIENT_LABEL: "true"}}}],
                "ports": [{"port": port} for port in (PORTS["http"], PORTS["grpc"], *more_ports)],
            },
            {
                "from": [{"namespaceSelector": {"matchLabels": monitoring}}],
                "ports": [{"port": port} for port in (PORTS["metrics"], *more_ports)],
            },
        ],
    }
    return _resource("networking.k8s.io/v1", "NetworkPolicy", name, spec)
