"""Headless Chromium on the real API. No scheduler runs, so a test moves its jobs itself."""

import socket
import threading

import httpx
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.browsing import Browser
from tiercel_service.api.app import create_app
from tiercel_service.api.context import Service
from tiercel_service.settings import Settings


@pytest.fixture
def browser():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        opened = Browser(playwright)
        yield opened
    assert not opened.faults


@pytest.fixture
def service(tmp_path, text):
    opened = Service.open(Settings(home=tmp_path, data_roots=f"{text.parent}:{tmp_path}"))
    yield opened
    opened.database.close()


@pytest.fixture
def api(service):
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_level="warning", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        headers = {"Authorization": f"Bearer {service.token}"}
        with httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client:
            yield client
        server.should_exit = server.force_exit = True
        thread.join()


@pytest.fixture
def visit(browser, api, service):
    return lambda address="", token=service.token, **device: browser.open(str(api.base_url), token, address, **device)
