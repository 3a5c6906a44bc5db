import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder into which pip has installed the manual's example, and the odd plug-ins."""
    folder = tmp_path_factory.mktemp("plugins")
    packages = [shutil.copytree(ROOT / path, folder / path) for path in ("examples/plugin", "tests/kinds/odd_package")]
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--quiet"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", *packages], check=True
    )
    return folder / "site"


@pytest.fixture
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
