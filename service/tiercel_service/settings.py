"""The TIERCEL_* environment variables."""

import os
import secrets
from pathlib import Path

from pydantic import SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from tiercel.spec.errors import InputError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TIERCEL_", env_ignore_empty=True, frozen=True)

    home: Path = Path("~/.tiercel")
    url: str = "http://127.0.0.1:8000"
    token: SecretStr | None = None
    data_roots: str = "."
    database_url: SecretStr | None = None
    ray_address: str | None = None

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @property
    def token_file(self) -> Path:
        return self.home / "token"

    def run_dir(self, job_id: str) -> Path:
        return self.home / "runs" / job_id

    def resolve_data_roots(self) -> list[Path]:
        roots = [Path(root).expanduser().resolve() for root in self.data_roots.split(":") if root]
        if not roots or not all(root.is_dir() for root in roots):
            raise InputError(f"TIERCEL_DATA_ROOTS={self.data_roots}: list existing folders, separated by colons")
        return roots

    def resolve_database_url(self) -> str:
        if not self.database_url:
            return f"sqlite:///{self.home / 'tiercel.db'}"
        url = self.database_url.get_secret_value()
        if not url.startswith("sqlite:///") or url.endswith(("///", ":memory:")):
            raise InputError("TIERCEL_DATABASE_URL: this release has only SQLite; use sqlite:///FILE, or unset it")
        return url

    def find_token(self) -> str | None:
        if self.token:
            token = self.token.get_secret_value().strip()
        else:
            token = self.token_file.read_text("utf-8-sig").strip() if self.token_file.exists() else ""
        if not (token.isascii() and token.isprintable()):
            raise InputError(f"{'TIERCEL_TOKEN' if self.token else self.token_file}: use printable ASCII only")
        return token or None

    def find_or_create_token(self) -> str:
        if token := self.find_token():
            return token
        token = secrets.token_urlsafe(32)
        with os.fdopen(os.open(self.token_file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            file.write(token + "\n")
        return token
