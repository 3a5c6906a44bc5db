"""The Makefile's parts leave no test out, and CI lets none skip."""

import os
import re
import subprocess
import sys

from tests.support import ROOT


def test_every_file_with_a_thorough_test_is_in_a_part():
    parts = re.findall(r"^test-[\w-]+: TESTS = (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    paths = [ROOT / path for part in parts for path in part.partition(" --")[0].split()]
    paths.append(ROOT / "tests" / "cuda")  # which has parts of its own
    thorough = [file for file in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.thorough\b", file.read_text())]
    assert len(thorough) > 30
    assert [file for file in thorough if not any(map(file.is_relative_to, paths))] == []


def test_a_skip_fails_under_ci(tmp_path):
    (tmp_path / "test_it.py").write_text("import pytest\ndef test_it(): pytest.skip('no tool')")
    command = [sys.executable, "-m", "pytest", "-p", "tests.no_skips", tmp_path]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    on_ci, elsewhere = (
        subprocess.run(command, cwd=ROOT, env=env | {"CI": ci}, capture_output=True, text=True) for ci in ("true", "")
    )
    assert (on_ci.returncode, "CI allows no skip: Skipped: no tool" in on_ci.stdout) == (1, True), on_ci.stdout
    assert (elsewhere.returncode, "1 skipped" in elsewhere.stdout) == (0, True)
