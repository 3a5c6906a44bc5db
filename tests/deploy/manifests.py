"""The manifests as kubectl renders them."""

import shutil
import subprocess

import yaml

from tests.support import ROOT, require

TARGETS = ["overlays/cpu", "overlays/gpu", "rayjob"]


def rendered(target):
    require(shutil.which("kubectl"), "kubectl is not installed")
    return list(yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", ROOT / "k8s" / target])))


def find(objects, kind, name=None):
    return next(item for item in objects if item["kind"] == kind and name in (None, item["metadata"]["name"]))


def pod_specs(value):
    if isinstance(value, dict) and "containers" in value:
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from pod_specs(part)
