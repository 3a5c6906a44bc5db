"""The Python client of the API."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self
from urllib.parse import quote

import httpx

from tiercel.spec.errors import InputError, Problem, SpecError
from tiercel_service.settings import Settings

Record = dict[str, Any]

_RECONNECT_FOR_S = 60


class ServiceError(RuntimeError):
    """The service refused a request, or, with `status` None, could not be reached."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Event(NamedTuple):
    id: str
    kind: str
    data: Record


class Client:
    """`url` and `token` default to TIERCEL_URL and TIERCEL_TOKEN, or the token file under TIERCEL_HOME.

    A bad spec raises a ValueError that lists its problems; any other refusal raises `Client.Error`.
    """

    Error = ServiceError

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        settings = Settings()
        self._url = url or settings.url
        token = token or settings.find_token()
        try:
            base = httpx.URL(self._url if "://" in self._url else f"http://{self._url}")
        except httpx.InvalidURL as error:
            raise InputError(f"TIERCEL_URL={self._url}: {error}; write it as http://HOST:PORT") from None
        self._http = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=60,  # the event stream sends a keep-alive every 15 s
            trust_env=base.host not in ("127.0.0.1", "localhost", "::1"),  # no proxy reaches our loopback
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def submit(self, spec: Any, *, idempotency_key: str | None = None) -> Record:
        """`spec` is a `JobSpec` or a mapping. Relative paths start at the service's first data root."""
        document = dict(spec) if isinstance(spec, Mapping) else spec.model_dump(mode="json")
        headers = {"Content-Type": "application/json"}
        if idempotency_key:
            headers["Idempotency-Key"] = idempotency_key
        return self._json("POST", "/jobs", content=json.dumps(document, default=str), headers=headers)

    def job(self, job_id: str) -> Record:
        return self._json("GET", _job_path(job_id))

    def jobs(self, *, state: str | None = None, name: str | None = None) -> Iterator[Record]:
        """Newest first."""
        return self._pages("/jobs", "jobs", state=state, name=name)

    def pause(self, job_id: str) -> Record:
        return self._json("POST", _job_path(job_id, "/pause"))

    def resume(self, job_id: str, overrides: Mapping[str, Any] | None = None) -> Record:
        """`overrides` is part of a spec, nested or with dotted keys."""
        return self._json("POST", _job_path(job_id, "/resume"), json={"overrides": overrides or {}})

    def checkpoints(self, job_id: str) -> list[Record]:
        return self._json("GET", _job_path(job_id, "/checkpoints"))["checkpoints"]

    def cancel(self, job_id: str) -> Record:
        return self._json("POST", _job_path(job_id, "/cancel"))

    def metrics(self, job_id: str, *, attempt: int | None = None) -> Iterator[Record]:
        """The true curve, or all that one attempt recorded."""
        return self._pages(_job_path(job_id, "/metrics"), "metrics", attempt=attempt)

    def capacity(self, job_id: str, *, from_step: int = 1, to_step: int | None = None) -> Record:
        """What other capacity factors would have dropped and wasted in those steps."""
        steps = {"from_step": from_step} | ({"to_step": to_step} if to_step else {})
        return self._json("GET", _job_path(job_id, "/capacity"), params=steps)

    def samples(self, job_id: str, step: int) -> Record:
        """The text, source and document of each sample of a step."""
        return self._json("GET", _job_path(job_id, f"/steps/{step:d}/samples"))

    def logs(self, job_id: str) -> str:
        with self._request("GET", _job_path(job_id, "/logs")) as response:
            return response.read().decode(errors="replace")

    def events(self, job_id: str, *, after: str | None = None) -> Iterator[Event]:
        """Every event from the start, or after the one with that id, until the job ends. Outlasts a restart."""
        give_up_at = 0.0  # a service that was never reached gets no second try
        while True:
            headers = {"Last-Event-ID": after} if after else {}
            try:
                with self._request("GET", _job_path(job_id, "/events"), headers=headers) as response:
                    try:
                        for event in _parse_events(response.iter_lines()):
                            after = event.id
                            yield event
                    finally:
                        give_up_at = time.monotonic() + _RECONNECT_FOR_S
                return
            except ServiceError as error:
                if error.status or time.monotonic() > give_up_at:
                    raise
            time.sleep(0.5)

    def _pages(self, path: str, key: str, **filters: Any) -> Iterator[Record]:
        query = {name: value for name, value in filters.items() if value is not None}
        while True:
            page = self._json("GET", path, params=query)
            yield from page[key]
            if page["next"] is None:
                return
            query["after"] = page["next"]

    def _json(self, method: str, path: str, **options: Any) -> Record:
        with self._request(method, path, **options) as response:
            return json.loads(response.read())

    @contextmanager
    def _request(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    raise _refusal(response)
                yield response
        except httpx.TransportError as error:
            raise ServiceError(
                f"cannot reach the service at {self._url} ({error}); start `tiercel serve`, or set TIERCEL_URL"
            ) from None


def _job_path(job_id: str, rest: str = "") -> str:
    return f"/jobs/{quote(job_id, safe='').replace('.', '%2E')}{rest}"


def _refusal(response: httpx.Response) -> Exception:
    try:
        detail = json.loads(response.read())["detail"]
    except (ValueError, KeyError, TypeError):
        detail = f"{response.url} answered {response.status_code} {response.reason_phrase}"
    if isinstance(detail, list):
        return SpecError(Problem(tuple(line["loc"][1:]), line["msg"], line["type"]) for line in detail)
    return ServiceError(detail, response.status_code)


def _parse_events(lines: Iterator[str]) -> Iterator[Event]:
    fields: dict[str, str] = {}
    for line in lines:
        if line.startswith("retry:"):
            raise httpx.ReadError("the service is shutting down")
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        elif "data" in fields:
            yield Event(fields["id"], fields["event"], json.loads(fields["data"]))
            fields = {}
