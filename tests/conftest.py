import gc
import os

import pytest
from hypothesis import settings

from tests.sealed_network import seal_network

SEALED = seal_network()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("TIERCEL_", "RAY_"))]:
    del os.environ[name]


# Tests run side by side, and threads that spin while they wait would slow each other down. Jobs set their own count.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="passive")
gc.set_threshold(50_000)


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


@pytest.fixture(autouse=True)
def _silence_noise():
    """pytest resets the warning filters for each test."""
    from tiercel.megatron.noise import silence_noise

    silence_noise()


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
