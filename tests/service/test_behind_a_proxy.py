"""No Ray answers these services, so their jobs stay queued."""

import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from torch.testing import assert_close

from tests.nginx import nginx
from tests.postgres import free_port
from tests.service.running import RunningService
from tests.support import TIERCEL, document, run_job, wait_for, weights
from tiercel_service import Client

pytestmark = pytest.mark.slow


@pytest.fixture
def serve(tmp_path, text):
    port, env = free_port(), {"TIERCEL_RAY_ADDRESS": f"http://127.0.0.1:{free_port()}", "TIERCEL_TOKEN": "secret"}
    with nginx(f"http://127.0.0.1:{port}") as url:
        yield url, lambda: RunningService(tmp_path / "home", text, port=port, env=env)


def test_a_watch_outlasts_a_service_that_is_killed_stopped_or_not_yet_back(serve, text):
    url, start = serve
    client, seen = Client(url, "secret"), []
    env = {**os.environ, "TIERCEL_URL": url, "TIERCEL_TOKEN": "secret"}
    with start() as first:
        job = client.submit(document(text))["id"]
        following = ThreadPoolExecutor().submit(lambda: [seen.append(event) for event in client.events(job)])
        wait_for(lambda: seen, "the first event")
        first.stop(signal.SIGKILL)
    with pytest.raises(Client.Error, match="502"):
        client.job(job)
    watch = subprocess.Popen([*TIERCEL, "watch", job], env=env, stdout=subprocess.PIPE, text=True)
    try:
        time.sleep(2)
        with start():
            client.pause(job)
            wait_for(lambda: seen[-1].data["state"] == "paused", "the stream to come back", 30)
        with start():
            client.cancel(job)
            following.result(30)
            assert seen == list(client.events(job))
            assert "cancelled on request" in watch.communicate(timeout=30)[0]
    finally:
        watch.kill()


@pytest.mark.thorough
def test_an_export_that_takes_over_a_minute_arrives_whole_and_one_that_fails_late_says_why(serve, text, tmp_path):
    url, start = serve
    client = Client(url, "secret")
    with start() as service, ThreadPoolExecutor() as pool:
        job = client.submit(document(text))["id"]
        run_job(tmp_path / "run", text)
        shutil.copytree(tmp_path / "run", service.home / "runs" / job, dirs_exist_ok=True)

        def exporters():
            with suppress(psutil.NoSuchProcess):
                return [child for child in service.process.children() if "export" in child.cmdline()]

        def held_for(seconds, file):
            download = pool.submit(client.export, job, file)
            (exporter,) = wait_for(exporters, "the export to begin")
            exporter.suspend()
            time.sleep(seconds)
            return download, exporter

        download, exporter = held_for(70, tmp_path / "model.tar")
        exporter.resume()
        download.result()
        subprocess.run(["tar", "--extract", "--file=model.tar"], cwd=tmp_path, check=True)
        assert_close(weights(tmp_path / f"{job}-step-10"), weights(tmp_path / "run"), atol=0, rtol=0)

        download, exporter = held_for(17, tmp_path / "failed.tar")
        exporter.kill()
        with pytest.raises(Client.Error, match=r"^the export was killed$"):
            download.result()
        download, exporter = held_for(17, tmp_path / "cut.tar")
        service.process.kill()
        service.process.wait()
        exporter.kill()
        with pytest.raises(Client.Error, match="cut short"):
            download.result()
    assert [file.name for file in tmp_path.glob("*.tar")] == ["model.tar"]
