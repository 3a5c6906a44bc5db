"""The manifests against a real Kubernetes API server."""

import json
import re
import secrets
import shutil
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from tests.deploy.manifests import TARGETS, find, pod_specs, rendered
from tests.postgres import free_port
from tests.support import ROOT, require, shared_file, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    require(shutil.which("kube-apiserver") and shutil.which("etcd"), "kube-apiserver and etcd are not installed")
    folder, token, (store, peers, api) = (
        tmp_path_factory.mktemp("kubernetes"),
        secrets.token_hex(),
        (free_port() for _ in range(3)),
    )
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    stored_at = f"http://127.0.0.1:{store}"
    etcd = f"--listen-client-urls={stored_at} --advertise-client-urls={stored_at} --listen-peer-urls=http://127.0.0.1:{peers}"
    server = (
        f"--etcd-servers={stored_at} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={api} "
        "--endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens --service-account-issuer=test "
        "--service-account-key-file=key --service-account-signing-key-file=key "
        "--service-cluster-ip-range=10.96.0.0/24 --disable-admission-plugins=ServiceAccount"
    )

    def run(*arguments, objects=()):
        options = [
            f"--server=https://127.0.0.1:{api}",
            f"--token={token}",
            "--insecure-skip-tls-verify",
            f"--cache-dir={folder}",
        ]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return subprocess.run(["kubectl", *options, *map(str, arguments)], input=listed, capture_output=True, text=True)

    with ExitStack() as stack, (folder / "log").open("w") as log:
        for command in (["etcd", *etcd.split()], ["kube-apiserver", *server.split()]):
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)).kill)
        wait_for(lambda: run("get", "--raw=/readyz").returncode == 0, "the API server", 90)
        assert run("apply", "--filename", ROOT / "k8s" / "base" / "namespace.yaml").returncode == 0
        yield run


@pytest.fixture(scope="module")
def dry_run(kubectl):
    assert kubectl("apply", "--server-side", "--filename", shared_file("kuberay")).returncode == 0
    wait_for(lambda: kubectl("get", "rayclusters,rayjobs").returncode == 0, "KubeRay's schemas")
    return lambda objects: kubectl("apply", "--dry-run=server", "--validate=strict", "--filename=-", objects=objects)


def as_pods(objects):
    """Only a Pod is checked in full, and against the namespace's `restricted` policy."""
    claims = [{"name": "data", "emptyDir": {}}]  # which a StatefulSet would add
    return [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": f"pod-{n}", "namespace": "tiercel"},
            "spec": {"volumes": claims, **spec},
        }
        for n, spec in enumerate(pod_specs(objects))
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_every_object_and_pod_template_passes_a_strict_dry_run(dry_run, target):
    objects = rendered(target)
    run = dry_run([*objects, *as_pods(objects)])
    assert (run.returncode, run.stderr) == (0, "")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("maxReplicas", "maxReplica"),
        ('"name": "head"', '"name": "Head"'),
        ('"runAsNonRoot": true', '"runAsNonRoot": false'),
    ],
)
def test_a_mistake_fails_that_check(dry_run, right, wrong):
    objects = json.loads(json.dumps([find(rendered("overlays/gpu"), "RayCluster")]).replace(right, wrong))
    assert dry_run([*objects, *as_pods(objects)]).returncode == 1


@pytest.mark.parametrize("target", TARGETS)
def test_what_no_schema_checks(target):
    objects = rendered(target)
    ray = (
        find(objects, "RayJob")["spec"]["rayClusterSpec"] if target == "rayjob" else find(objects, "RayCluster")["spec"]
    )
    assert f"\nray=={ray['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert all(group["minReplicas"] <= group["maxReplicas"] for group in ray["workerGroupSpecs"])
    assert "Secret" not in [item["kind"] for item in objects]
    for container in (container for spec in pod_specs(objects) for container in spec["containers"]):
        assert re.fullmatch(r"tiercel:(cpu|cuda)|postgres:\d+", container["image"])
        assert {"cpu", "memory"} <= container["resources"]["limits"].keys()


def test_the_compose_file_sets_what_the_manifests_set():
    compose = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())["services"]["service"]
    (container,) = find(rendered("overlays/cpu"), "Deployment")["spec"]["template"]["spec"]["containers"]
    assert {entry["name"] for entry in container["env"]} - {"TIERCEL_HOME"} <= compose["environment"].keys()
    assert compose["command"] == container["command"][:4]
