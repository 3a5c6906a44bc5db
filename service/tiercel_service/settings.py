"""The TIERCEL_* environment variables."""

import os
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tiercel.spec.errors import InputError
from tiercel.spec.sources import Roots


def _variable(name: str, default: str | None = None, *, is_secret: bool = False) -> Any:
    return field(default_factory=lambda: os.environ.get(f"TIERCEL_{name}") or default, repr=not is_secret)


@dataclass
class Settings:
    """No pydantic here: importing it would be a third of a client command's time."""

    home: Path = _variable("HOME", "~/.tiercel")  # noqa: RUF009
    url: str = _variable("URL", "http://127.0.0.1:8000")
    token: str | None = _variable("TOKEN", is_secret=True)
    data_roots: str = _variable("DATA_ROOTS", ".")
    database_url: str | None = _variable("DATABASE_URL", is_secret=True)
    ray_address: str | None = _variable("RAY_ADDRESS")

    def __post_init__(self) -> None:
        self.home = Path(self.home).expanduser().absolute()

    @property
    def token_file(self) -> Path:
        return self.home / "token"

    def run_dir(self, job_id: str) -> Path:
        return self.home / "runs" / job_id

    def resolve_data_roots(self) -> Roots:
        roots = [Path(root).expanduser().resolve() for root in self.data_roots.split(":") if root]
        if not roots or not all(root.is_dir() for root in roots):
            raise InputError(f"TIERCEL_DATA_ROOTS={self.data_roots}: list existing folders, separated by colons")
        url, ray_token = self.resolve_database_url(), os.environ.get("RAY_AUTH_TOKEN_PATH", "~/.ray/auth_token")
        files = [str(self.token_file), ray_token, *([url.removeprefix("sqlite:///")] * url.startswith("sqlite"))]
        return Roots(roots, [Path(file).expanduser().resolve() for file in files])

    def resolve_database_url(self) -> str:
        if not self.database_url:
            return f"sqlite:///{self.home / 'tiercel.db'}"
        scheme, _, rest = self.database_url.strip().partition("://")
        if scheme.partition("+")[0] in ("postgres", "postgresql") and rest:
            return f"postgresql+psycopg://{rest}"
        if scheme != "sqlite" or not rest.startswith("/") or rest.endswith(("/", ":memory:")):
            raise InputError("TIERCEL_DATABASE_URL: write postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE")
        return f"sqlite://{rest}"

    def resolve_ray_url(self) -> str | None:
        """Of the dashboard, which serves the Jobs API."""
        if not self.ray_address:
            return None
        url = (self.ray_address if "://" in self.ray_address else f"http://{self.ray_address}").rstrip("/")
        if not url.startswith(("http://", "https://")) or url.endswith((":6379", "://auto")):
            raise InputError("TIERCEL_RAY_ADDRESS: give the address of Ray's dashboard, as in http://HEAD:8265")
        return url

    def find_token(self) -> str | None:
        if self.token:
            token = self.token.strip()
        else:
            token = self.token_file.read_text("utf-8-sig").strip() if self.token_file.exists() else ""
        if not (token.isascii() and token.isprintable()):
            raise InputError(f"{'TIERCEL_TOKEN' if self.token else self.token_file}: use printable ASCII only")
        return token or None

    def find_or_create_token(self) -> str:
        if token := self.find_token():
            return token
        with tempfile.NamedTemporaryFile("w", dir=self.home) as draft:  # which only its owner can read
            print(secrets.token_urlsafe(32), file=draft, flush=True)
            with suppress(FileExistsError):  # another replica was first
                os.link(draft.name, self.token_file)
        if token := self.find_token():
            return token
        raise InputError(f"{self.token_file} is empty; delete it, or set TIERCEL_TOKEN")
