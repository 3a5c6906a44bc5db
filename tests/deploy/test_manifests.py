"""The manifests against a real Kubernetes API server."""

import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager

import pytest
import yaml

from tests.deploy.manifests import TARGETS, container_of, find, pod_specs, ray_cluster_of, rendered
from tests.postgres import free_port
from tests.support import ROOT, column, require, shared_file, wait_for

pytestmark = pytest.mark.slow

CAP_IPC_LOCK = 14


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

    config = {
        "clusters": [
            {"name": "test", "cluster": {"server": f"https://127.0.0.1:{api}", "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(config))

    def run(*arguments, objects=()):
        options = [f"--kubeconfig={folder}/config", f"--cache-dir={folder}"]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return subprocess.run(["kubectl", *options, *map(str, arguments)], input=listed, capture_output=True, text=True)

    with ExitStack() as stack, (folder / "log").open("w") as log:
        for command in (["etcd", *etcd.split()], ["kube-apiserver", *server.split()]):
            stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)).kill)
        wait_for(lambda: run("get", "--raw=/readyz").returncode == 0, "the API server", 90)
        assert run("apply", "--filename=-", objects=[find(rendered("base"), "PriorityClass")]).returncode == 0
        run.config = folder / "config"
        yield run


@pytest.fixture(scope="module")
def dry_run(kubectl):
    assert kubectl("apply", "--server-side", "--filename", shared_file("kuberay")).returncode == 0
    wait_for(lambda: kubectl("get", "rayclusters,rayjobs").returncode == 0, "KubeRay's schemas")

    def admits_root():
        pod = ("run", "root", "--image=root", "--namespace=tiercel", "--dry-run=server")
        return kubectl(*pod).returncode == 0

    def run(objects):
        """Under the policy of the objects' own namespace, or else of the base's."""
        namespace = find([*objects, *rendered("base")], "Namespace")
        assert kubectl("apply", "--filename=-", objects=[namespace]).returncode == 0
        policy = namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"]
        wait_for(lambda: admits_root() == (policy == "privileged"), "admission's cache to have the policy", 60)
        return kubectl("apply", "--dry-run=server", "--validate=strict", "--filename=-", objects=objects)

    return run


def as_pods(objects):
    """Only a Pod is checked in full, and against the namespace's policy."""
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


@pytest.mark.parametrize("target", [*TARGETS, "rayjob-kueue"])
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
    ray = ray_cluster_of(objects)
    assert f"\nray=={ray['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    assert all(group["minReplicas"] <= group["maxReplicas"] for group in ray["workerGroupSpecs"])
    assert "Secret" not in [item["kind"] for item in objects]
    for container in (container for spec in pod_specs(objects) for container in spec["containers"]):
        assert re.fullmatch(r"tiercel:(cpu|cuda)|postgres:\d+", container["image"])
        assert {"cpu", "memory"} <= container["resources"]["limits"].keys()


@pytest.mark.parametrize("target", ["overlays/gpu", "rayjob"])
def test_the_api_server_refuses_to_evict_a_head(kubectl, tmp_path, target):
    objects, name = rendered(target), target.replace("/", "-")
    budget, head = find(objects, "PodDisruptionBudget"), ray_cluster_of(objects)["headGroupSpec"]["template"]
    pod = {"apiVersion": "v1", "kind": "Pod", **head}
    pod["metadata"].update(name=name, namespace="tiercel")
    assert kubectl("apply", "--filename=-", objects=[find(rendered("base"), "Namespace"), budget, pod]).returncode == 0
    is_up = json.dumps({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}})
    assert kubectl("patch", "--namespace=tiercel", "pod", name, "--subresource=status", "-p", is_up).returncode == 0

    (tmp_path / "eviction").write_text(
        json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    )
    eviction = f"--raw=/api/v1/namespaces/tiercel/pods/{name}/eviction"
    with budgets_counted(kubectl, budget["metadata"]["name"]):
        assert "disruption budget" in kubectl("create", eviction, "--filename", tmp_path / "eviction").stderr
    assert container_of({"template": head})["lifecycle"]["preStop"]["exec"]["command"] == ["tiercel", "drain"]


@contextmanager
def budgets_counted(kubectl, name):
    command = [
        "kube-controller-manager",
        f"--kubeconfig={kubectl.config}",
        "--controllers=disruption",
        "--secure-port=0",
    ]
    with subprocess.Popen([*command, "--leader-elect=false"], stderr=subprocess.DEVNULL) as controller:
        try:
            healthy = ("get", "--namespace=tiercel", "pdb", name, "--output=jsonpath={.status.currentHealthy}")
            wait_for(lambda: kubectl(*healthy).stdout == "1", "the budget to count the head", 60)
            yield
        finally:
            controller.kill()


def test_an_rdma_worker_runs_as_user_1000_and_may_lock_memory():
    if os.geteuid():
        pytest.skip("the container starts as root")
    container = container_of(ray_cluster_of(rendered("overlays/rdma"))["workerGroupSpecs"][0])
    granted = ",".join(f"+{name.lower()}" for name in container["securityContext"]["capabilities"]["add"])
    as_kubernetes_would = ["setpriv", "--no-new-privs", f"--bounding-set=-all,{granted}"]
    env = {"PATH": os.environ["PATH"], "KUBERAY_GEN_RAY_START_CMD": "grep -E '^(Uid|CapEff)' /proc/self/status"}
    run = subprocess.run([*as_kubernetes_would, *container["command"]], env=env, capture_output=True, text=True)
    assert run.stdout.split() == ["Uid:", *["1000"] * 4, "CapEff:", f"{1 << CAP_IPC_LOCK:016x}"], run.stderr


def test_a_volume_that_belongs_to_root_stops_the_service_with_its_cure():
    if os.geteuid():
        pytest.skip("only root can be another user")
    (check,) = find(rendered("overlays/cpu"), "Deployment")["spec"]["template"]["spec"]["initContainers"]
    with tempfile.TemporaryDirectory(dir="/tmp") as volume:
        command = [word.replace("/tiercel/", f"{volume}/") for word in check["command"]]
        refused = subprocess.run(command, user=1000, capture_output=True, text=True)
        assert (refused.returncode, "chown" in refused.stdout) == (1, True)
        os.chown(volume, 1000, 1000)
        assert subprocess.run(command, user=1000).returncode == 0


def test_a_spot_worker_drains_within_its_notice_and_nothing_else_is_on_spot_nodes():
    objects = rendered("overlays/spot")
    ray = ray_cluster_of(objects)
    (workers,) = ray["workerGroupSpecs"]
    *_, seconds = container_of(workers)["lifecycle"]["preStop"]["exec"]["command"]
    assert int(seconds) < workers["template"]["spec"]["terminationGracePeriodSeconds"] <= 15  # on GKE

    def labels(group, operator):
        (required,) = group["template"]["spec"]["affinity"]["nodeAffinity"].values()
        rules = [rule for term in required["nodeSelectorTerms"] for rule in term["matchExpressions"]]
        return [(rule["key"], rule["values"]) for rule in rules if rule["operator"] == operator]

    database = find(objects, "StatefulSet")["spec"]
    assert labels(workers, "In") == labels(ray["headGroupSpec"], "NotIn") == labels(database, "NotIn") != []


def test_the_components_combine_and_the_monitors_find_their_pods(tmp_path):
    components = [os.path.relpath(path, tmp_path) for path in (ROOT / "k8s" / "components").iterdir()]
    overlay = {"resources": [os.path.relpath(ROOT / "k8s" / "overlays" / "gpu", tmp_path)], "components": components}
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    objects = rendered(tmp_path)
    service, monitor = find(objects, "Deployment")["spec"], find(objects, "PodMonitor", "tiercel")["spec"]
    assert monitor["selector"] == service["selector"]
    assert all(each["metadata"]["labels"]["release"] for each in objects if each["kind"] == "PodMonitor")
    assert column(monitor["podMetricsEndpoints"], "port") == column(container_of(service)["ports"], "name")
    policy = find(objects, "NetworkPolicy", "tiercel-ray")["spec"]
    assert find(objects, "PodMonitor", "tiercel-ray")["spec"]["selector"] == policy["podSelector"]


def test_on_aks_the_shared_volume_is_nfs():
    objects = rendered("overlays/aks")
    name = find(objects, "PersistentVolumeClaim", "tiercel-shared")["spec"]["storageClassName"]
    assert find(objects, "StorageClass", name)["parameters"]["protocol"] == "nfs"


def test_every_pod_of_ours_has_a_service_account_that_a_cloud_identity_can_name():
    objects = rendered("overlays/bucket")
    ours = [spec for spec in pod_specs(objects) if spec["containers"][0]["image"].startswith("tiercel")]
    accounts = [spec["serviceAccountName"] for spec in ours]
    assert sorted(accounts) == ["tiercel", "tiercel", "tiercel-ray-head"]
    assert all(find(objects, "ServiceAccount", name) for name in accounts)


def test_the_compose_file_sets_what_the_manifests_set():
    compose = yaml.safe_load((ROOT / "docker" / "compose.yaml").read_text())["services"]["service"]
    (container,) = find(rendered("overlays/cpu"), "Deployment")["spec"]["template"]["spec"]["containers"]
    assert {entry["name"] for entry in container["env"]} - {"TIERCEL_HOME"} <= compose["environment"].keys()
    assert compose["command"] == container["command"][:4]


def test_the_bucket_overlay_shares_no_volume_and_gives_each_pod_of_ours_the_keys():
    objects = rendered("overlays/bucket")
    assert not re.search("ReadWriteMany|persistentVolumeClaim", json.dumps(objects))
    ours = [each for spec in pod_specs(objects) for each in spec["containers"] if each["image"].startswith("tiercel")]
    assert [each["envFrom"][0]["secretRef"]["name"] for each in ours] == ["tiercel-store"] * 3
