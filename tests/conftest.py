import gc
import os
import random
import re
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

from gpu_check.wheels import make_importable
from tests.sealed_network import seal_network

SEALED = seal_network()
pytest_plugins = ["tests.no_skips"]

# A borrowed GPU machine has neither.
if not find_spec("tiercel"):
    make_importable()
if find_spec("hypothesis"):
    from hypothesis import settings
    from hypothesis.internal.conjecture import providers

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
    settings.load_profile("seeded")
    # Hypothesis also draws literals from the modules imported so far, which makes its examples depend on earlier tests.
    mock.patch.object(providers, "_get_local_constants", providers.Constants).start()

for name in [name for name in os.environ if name.startswith(("TIERCEL_", "RAY_", "AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[name]

os.environ["PATH"] += ":/usr/sbin"  # nginx and nft, which Debian keeps off an ordinary user's path

# Tests run side by side, and threads that spin while they wait would slow each other down. Jobs set their own count.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
gc.set_threshold(50_000)


def pytest_ignore_collect(collection_path, config):
    """Leave out tests/cuda unless the null driver is loaded.

    `-m gpu` imports only the files that have such a test: the rest need packages that a GPU machine may lack.
    """
    if collection_path == Path(__file__).with_name("cuda") and "NULL_DRIVER_GPUS" not in os.environ:
        return True
    if re.fullmatch(r"gpu( and (not )?\w+)*", config.option.markexpr.strip()):
        files = collection_path.rglob("test_*.py") if collection_path.is_dir() else [collection_path]
        if not any(b"pytest.mark.gpu" in file.read_bytes() for file in files):
            return True
    return None


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    from tests.support import require

    if item.get_closest_marker("ray"):
        require(SEALED, "Ray runs only in a sealed network, which needs root or user namespaces")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    os.environ["TIERCEL_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A folder of short documents that a tiny model can learn from."""
    folder = tmp_path_factory.mktemp("data") / "text"
    folder.mkdir()
    for factor in range(2, 42):
        lines = (f"{factor} times {n} is {factor * n}.\n" for n in range(3 + factor % 17))
        (folder / f"table-{factor:02}.txt").write_text("".join(lines))
    return folder


@pytest.fixture(scope="session")
def prose(text):
    """Half a megabyte of random words by Zipf's law, which no small model learns by heart."""
    chance = random.Random(0)
    words = ["".join(chance.choices("eeettaaooiinnsshrdlcumwfgypb", k=chance.randint(1, 8))) for _ in range(2000)]
    file = text.with_name("prose.txt")
    file.write_text(" ".join(chance.choices(words, [1 / rank for rank in range(1, 2001)], k=100_000)))
    return file


@pytest.fixture(scope="module", autouse=True)
def _keep_collections_short():
    """Every job ends with a full garbage collection, which need not walk what earlier modules have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _silence_noise():
    """pytest resets the warning filters for each test."""
    from tiercel.adapters.megatron_import import silence_noise

    silence_noise()


@pytest.fixture(autouse=True)
def _forget_earlier_tests(monkeypatch):
    """Reset torch's generator, and the long retries that a job in this process has turned on."""
    import torch

    from tiercel.storage import retry

    torch.manual_seed(0)
    monkeypatch.setattr(retry, "_retry_for_s", retry._BRIEF_S)


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory, text):
    """A byte-level BPE, saved with the truncation and padding that people leave in such files."""
    import tokenizers

    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train([str(file) for file in text.iterdir()], 300, show_progress=False, special_tokens=["<|endoftext|>"])
    trained.enable_truncation(4)
    trained.enable_padding()
    trained.save(str(path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return path


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, text):
    """The run folder of the job that recovery tests interrupt."""
    from tests.support import DRILL, run_job

    run_job(run_dir := tmp_path_factory.mktemp("undisturbed"), text, *DRILL)
    return run_dir


@pytest.fixture
def gate(tmp_path_factory):
    from tests.gate import Gate

    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="session")
def minio():
    from tests.stores import Minio
    from tests.support import require

    require(SEALED, "storage clients run only in a sealed network, which needs root or user namespaces")
    with Minio() as server:
        yield server


@pytest.fixture
def use_env(monkeypatch):
    """A process keeps one client for each bucket, so other variables need another bucket."""
    return lambda env: [monkeypatch.setenv(*item) for item in env.items()]


@pytest.fixture
def bucket(minio, use_env):
    from tiercel.storage import locate

    use_env(minio.env)
    return locate(minio.new_bucket())


@pytest.fixture
def container(use_env):
    from tests.stores import Azurite
    from tiercel.storage import locate

    with Azurite() as server:
        use_env(server.env)
        yield locate(server.bucket)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 16 MB."""
    from tests.stores import mounted

    with mounted(tmp_path, 'mount -t tmpfs -o size=16m none "$0"') as seen_from_outside:
        yield seen_from_outside


@pytest.fixture
def cached_view(tmp_path):
    """Gives views of one folder, each with the caches of an NFS client."""
    from tests.stores import cached

    (tmp_path / "server").mkdir()
    with ExitStack() as mounts:
        yield lambda: mounts.enter_context(cached(tmp_path / "server"))


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    """An empty one of each kind."""
    from tiercel.storage import locate

    if request.param in ("folder", "cached"):
        return locate((tmp_path if request.param == "folder" else request.getfixturevalue("cached_view")()) / "store")
    return request.getfixturevalue({"s3": "bucket", "az": "container"}[request.param]) / "store"


@pytest.fixture
def spiky(tmp_path):
    """Samples 140 to 148, which are steps 36 and 37, are noise."""
    calm, noise = (
        "the quick brown fox jumps over. " * 140,
        "".join(random.Random(0).choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789", k=255)),
    )
    (source := tmp_path / "spiky.txt").write_text(f"{calm}t{noise}{calm}")
    return source
