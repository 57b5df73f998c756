"""Config sections that apply to a whole installation: storage, budgets, webhooks, API and UI."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from cortex_worker.base.text import Name
from cortex_worker.config.section import (
    EnvVarName,
    LocalPath,
    PositiveCount,
    Section,
    Url,
    build_field_error,
)
from cortex_worker.models.budgets import Budget
from cortex_worker.models.identity import Scope
from cortex_worker.models.webhooks import Network

STORAGE_DIRECTORY = Path("cortex_storage")


class Storage(Section):
    base_path: LocalPath = Field(default=STORAGE_DIRECTORY, validate_default=True)
    """The directory of the embedded database. It is created if it does not exist."""


class Sqlite(Section):
    enabled: bool = True
    """Allows the embedded SQLite database. If false, PostgreSQL is required."""
    path: LocalPath | None = None
    """The path of the SQLite file. The default is cortex.db in `storage.base_path`."""
    wal_mode: bool = True
    """Enables write-ahead logging, so that a write blocks no reads. Requires a local disk."""


class Redis(Section):
    enabled: bool = False
    """Connects to Redis with these settings. A fleet also requires CORTEX_DATABASE_URL."""
    host: str = "127.0.0.1"
    port: int = Field(default=6379, ge=1, le=65_535)
    db: int = Field(default=0, ge=0)
    password_env_var: EnvVarName | None = None
    tls_enabled: bool = False
    key_prefix: Name = "cortex"
    """The prefix of every Redis key and channel."""


class History(Section):
    enabled: bool = True
    """The model receives the earlier turns that have the same user and `thread_id`."""
    retention_days: float | None = Field(default=None, gt=0, le=36_500)
    """Finished work is deleted after this many days. If unset, finished work is kept."""
    encryption_enabled: bool = False
    """Encrypts stored requests, outputs and files. They cannot be read without the key."""
    encryption_key_env_var: EnvVarName = "CORTEX_ENCRYPTION_KEY"
    """The environment variable that holds the encryption key."""


class Limit(Section, Budget, frozen=True):
    pass


class Budgets(Limit, frozen=True):
    """`tokens` and `usd` are the default budget of each session."""

    per_user_per_day: Limit = Limit()


class Webhooks(Section):
    secret_env_var: EnvVarName = "CORTEX_WEBHOOK_SECRET"
    """The environment variable that holds the secret for signing webhooks."""
    allowed_networks: tuple[Network, ...] = ()
    """Private networks that webhooks may be sent to, such as 10.0.0.0/8."""


class Api(Section):
    requests_per_minute: PositiveCount = 600
    """The rate limit for each user token that has no limit of its own."""
    service_requests_per_minute: PositiveCount | None = None
    """The rate limit for each service token. If unset, there is no limit."""
    log_requests: bool = True
    """Logs one JSON line per request."""
    ag_ui: bool = False
    """Serves AG-UI at /ag-ui. Requires the extra `ag-ui`."""
    public_url: Url | None = None
    """The API URL advertised in A2A cards. The default is the URL of the incoming request."""


UserName = Annotated[str, Field(pattern=r"^[^:\x00-\x1f\x7f-\x9f]{1,200}$")]


class Login(Section):
    password_env_var: EnvVarName
    scopes: tuple[Scope, ...] = Field(default=(Scope.READ, Scope.WRITE), min_length=1)


class UiAuth(Section):
    mode: Literal["token", "basic", "none"] = "token"
    """The console's sign-in method. Tokens work in every mode. `none` is for loopback only, and
    `cortex api` ignores it."""
    users: dict[UserName, Login] = {}
    """Console users for `mode: basic`. Each has the permissions of a token for that user."""

    @model_validator(mode="after")
    def _validate_users(self) -> Self:
        if self.mode == "basic" and not self.users:
            raise build_field_error(
                "`mode: basic` requires `users`, each with a `password_env_var`", "mode"
            )
        if self.users and self.mode != "basic":
            raise build_field_error("`users` has no effect without `mode: basic`", "users")
        return self


class Ui(Section):
    enabled: bool = True
    """Whether the API also serves the console."""
    title: str = Field(default="Cortex", min_length=1, max_length=100)
    """The title shown at the top of the console's pages."""
    host: str = "127.0.0.1"
    """The listen address of `cortex publish ui`."""
    port: int = Field(default=8090, ge=0, le=65_535)
    auth: UiAuth = UiAuth()
