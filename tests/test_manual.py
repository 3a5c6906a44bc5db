"""The README's commands run, and the manual is in step with the code."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from tests.support import ROOT
from tiercel_service.api.app import create_app
from tiercel_service.cli.main import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
README_BLOCKS = re.findall(r"```sh\n(.*?)```", PAGES[0].read_text(), re.DOTALL)


def test_the_spec_page_is_what_the_schema_gives():
    page = runpy.run_path(str(ROOT / "docs" / "spec_tables.py"))["current_page"]()
    assert (ROOT / "docs" / "spec.md").read_text() == page, "run `make docs`"


def test_every_command_and_route_is_described():
    commands, routes = ((ROOT / "docs" / name).read_text() for name in ("running.md", "api.md"))
    assert not [
        name
        for name, command in typer.main.get_command(app).commands.items()
        if not command.hidden and not re.search(rf"`(tiercel )?{name}\b", commands)
    ]
    paths = create_app(None).openapi()["paths"]
    assert not [
        path
        for path in paths
        if f"/{path.rpartition('/')[2]}".replace("job_", "").replace("token_", "").replace("sweep_", "") not in routes
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readmes_make_targets_exist():
    targets = re.findall(r"make ([\w-]+)", README_BLOCKS[0])
    assert subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, capture_output=True).returncode == 0
    assert {"demo", "test"} <= set(targets)


@pytest.mark.ray
def test_the_readmes_commands(tmp_path):
    """Word for word, on an example that is cut to a few steps."""
    (tmp_path / "examples").mkdir()
    example = (ROOT / "examples" / "tiny.yaml").read_text()
    (tmp_path / "examples" / "tiny.yaml").write_text(example.replace("max_steps: 100", "max_steps: 12"))
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    (tmp_path / ".venv" / "bin" / "activate").write_text(f"PATH={Path(sys.executable).parent}:$PATH")
    script, env = (
        f"trap 'kill $!; wait' EXIT\n{README_BLOCKS[1]}",
        {**os.environ, "TIERCEL_HOME": str(tmp_path / "home")},
    )
    run = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "succeeded at step 12 of 12" in run.stdout
    assert not re.search("warn|Traceback", run.stderr, re.IGNORECASE), run.stderr
