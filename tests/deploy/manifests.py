"""The manifests as kubectl renders them."""

import shutil
import subprocess

import yaml

from tests.support import ROOT, require

TARGETS = [*(f"overlays/{name}" for name in ("aks", "bucket", "cpu", "gpu", "rdma", "spot")), "rayjob"]


def rendered(target):
    require(shutil.which("kubectl"), "kubectl is not installed")
    return list(yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", ROOT / "k8s" / target])))


def find(objects, kind, name=None):
    return next(item for item in objects if item["kind"] == kind and name in (None, item["metadata"]["name"]))


def ray_cluster_of(objects):
    ray = next(item for item in objects if item["kind"] in ("RayCluster", "RayJob"))["spec"]
    return ray.get("rayClusterSpec", ray)


def container_of(group):
    (container,) = group["template"]["spec"]["containers"]
    return container


def shrunk(target="overlays/cpu", most=3):
    """The manifest, with nodes that fit this machine and leave within seconds."""
    ray = ray_cluster_of(rendered(target))
    (group,) = ray["workerGroupSpecs"]
    assert (group["minReplicas"], group.get("replicas", 0)) == (0, 0)
    limits = container_of(group)["resources"]["limits"]
    limits.update({name: "1" for name in limits if name != "memory"})
    group["maxReplicas"], ray["autoscalerOptions"]["idleTimeoutSeconds"] = most, 15
    return ray


def pod_specs(value):
    if isinstance(value, dict) and "containers" in value:
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from pod_specs(part)
