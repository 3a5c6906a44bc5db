"""What a borrowed machine lacks. `python -m gpu_check.wheels` gathers it, and the check unpacks it there.

Only the standard library may be imported here.
"""

import atexit
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / ".gpu-wheels"
PYTHON = "3.12"
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux2014_x86_64")

# constraints.txt has the versions.
GATHERED = (
    "annotated-types",
    "cloudpickle",
    "einops",
    "fla-core",
    "joblib",
    "megatron-core",
    "protobuf",
    "psutil",
    "pydantic",
    "pydantic-core",
    "tensorboardx",
    "typing-extensions",
    "typing-inspection",
)
# Too large to carry: the machine has these, and so whatever they require.
ASSUMED = ("torch", "triton", "lightning", "transformers", "numba")
_PIN = re.compile(r"(?P<pin>(?P<name>[\w.-]+)==[^;\s]+)(; python_version (?P<test><|>=) '(?P<python>[\d.]+)')?")


def pins() -> list[str]:
    """Give the gathered packages' versions for the borrowed machine's Python.

    pip would judge a constraint's marker by the Python that runs it, even with --python-version.
    """
    found = []
    for line in (ROOT / "constraints.txt").read_text().splitlines():
        match = _PIN.fullmatch(line)
        if not match or match["name"].lower().replace("_", "-") not in GATHERED:
            continue
        if match["test"] is None or (_version(PYTHON) < _version(match["python"])) == (match["test"] == "<"):
            found.append(match["pin"])
    return found


def _version(text: str) -> list[int]:
    return [int(number) for number in text.split(".")]


def gather() -> None:
    """For the borrowed machine's Python, whichever one runs this."""
    with tempfile.TemporaryDirectory() as draft:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        command += ["--python-version", PYTHON, "--implementation", "cp"]
        command += [f"--platform={platform}" for platform in _PLATFORMS]
        if subprocess.run([*command, "--dest", draft, *pins()]).returncode:
            raise SystemExit("error: pip could not download the wheels; run this where it can reach a package index")
        shutil.rmtree(FOLDER, ignore_errors=True)
        FOLDER.mkdir()
        for wheel in Path(draft).iterdir():
            shutil.copy(wheel, FOLDER)
    megabytes = sum(wheel.stat().st_size for wheel in FOLDER.iterdir()) / 1e6
    print(f"{FOLDER} holds {len(GATHERED)} wheels, {megabytes:.1f} MB; take it along with the checkout")


def make_importable() -> None:
    """Put this checkout on the path of this process and its children, and the wheels unless Tiercel is installed."""
    paths = [str(ROOT), str(ROOT / "workers")]
    if not any(distributions(name="tiercel")):
        paths.append(_unpacked())
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))


def _unpacked() -> str:
    """In a temporary folder, so that the machine's Python stays as it is."""
    cure = "name another with PYTHON=, such as one in which Tiercel is installed"
    if not sys.version.startswith(f"{PYTHON}."):
        raise SystemExit(f"error: the gathered wheels are for Python {PYTHON}, which {sys.executable} is not; {cure}")
    if lacking := [name for name in ASSUMED if not find_spec(name)]:
        raise SystemExit(f"error: {sys.executable} lacks {', '.join(lacking)}; {cure}")
    wheels = {wheel.name.partition("-")[0].lower().replace("_", "-"): wheel for wheel in FOLDER.glob("*.whl")}
    if lacking := [name for name in GATHERED if name not in wheels]:
        raise SystemExit(
            f"error: {FOLDER} lacks {', '.join(lacking)}; run `make gpu-wheels` on a machine with a network, and bring "
            "that folder along"
        )
    site = tempfile.mkdtemp(prefix="tiercel-wheels-")
    atexit.register(shutil.rmtree, site, ignore_errors=True)
    for name in GATHERED:
        with zipfile.ZipFile(wheels[name]) as archive:
            archive.extractall(site)
    return site


if __name__ == "__main__":
    gather()
