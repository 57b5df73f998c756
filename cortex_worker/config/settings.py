"""Reads the CORTEX_* environment variables, which select the fleet or the embedded database."""

import io
import os
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import parse_qs, quote, unquote, urlsplit

from dotenv import load_dotenv
from dotenv.parser import parse_stream
from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from cortex_worker.base.errors import ConfigError
from cortex_worker.config.schema import CortexConfig
from cortex_worker.models.identity import Scope
from cortex_worker.models.states import InteractionMode

MAX_ENV_FILE_CHARS = 1_000_000


def load_env_file() -> None:
    """Load .env into the environment.

    An invalid line is an error, because skipping it could select the wrong database.
    """
    # The directory may be a virtualenv.
    if not (path := Path(".env")).exists() or path.is_dir():
        return
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_ENV_FILE_CHARS + 1)
        if len(text) > MAX_ENV_FILE_CHARS:
            raise ConfigError(
                f".env:1: the file is over the limit of {MAX_ENV_FILE_CHARS:,} characters"
            )
        for binding in parse_stream(io.StringIO(text)):
            if binding.error:
                source_text = binding.original.string  # Includes the preceding blank lines.
                line_number = binding.original.line + source_text.removesuffix(
                    source_text.lstrip()
                ).count("\n")
                raise ConfigError(f".env:{line_number}: expected NAME=value, with any quote closed")
        load_dotenv(stream=io.StringIO(text))
    except (OSError, ValueError) as error:
        raise ConfigError(f".env:1: the file must be readable UTF-8 text: {error}") from None


_TLS_FILE_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


class SentinelSettings(NamedTuple):
    hosts: list[tuple[str, int]]
    master: str
    db: int
    username: str | None  # `username` and `password` are for the Redis server.
    password: str | None
    sentinel_password: str | None
    tls: dict[str, str] | None  # redis-py's options, for the sentinels and for Redis.


def parse_sentinel_url(url: str) -> SentinelSettings | None:
    if not url.startswith(("sentinel://", "sentinels://")):
        return None
    try:
        parts = urlsplit(url)
        credentials, _, hosts = parts.netloc.rpartition("@")
        username, _, password = credentials.partition(":")
        options = {name: value for name, [value] in parse_qs(parts.query).items()}
        tls = None
        if parts.scheme == "sentinels":
            tls_files = {name: options.pop(name) for name in _TLS_FILE_OPTIONS if name in options}
            tls = {"ssl_cert_reqs": "required", **tls_files}
        sentinel_settings = SentinelSettings(
            [
                (str(address.hostname), address.port or 26379)
                for address in (urlsplit(f"//{host}") for host in hosts.split(","))
            ],
            options.pop("master"),
            int(parts.path.strip("/") or 0),
            unquote(username) or None,
            unquote(password) or None,
            options.pop("sentinel_password", None),
            tls,
        )
        if not options:
            return sentinel_settings
    except KeyError, ValueError:
        pass
    raise ConfigError(
        "CORTEX_REDIS_URL: expected "
        "sentinel://[USER:PASSWORD@]HOST:PORT,HOST:PORT[/DB]?master=NAME, "
        "with `&sentinel_password=…` if the sentinels require a password. For TLS, use sentinels://."
    )


MIN_TOKEN_LENGTH = 16
SQLITE_FILE = "cortex.db"
LogLevel = Annotated[Literal["DEBUG", "INFO", "WARNING", "ERROR"], BeforeValidator(str.upper)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="CORTEX_",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
    )

    config: Path = Path("cortex.yaml")
    storage_path: Path | None = None
    database_url: str | None = Field(default=None, pattern=r"^postgres(ql)?://", repr=False)
    redis_url: str | None = Field(default=None, pattern=r"^(rediss?|sentinels?)://", repr=False)
    api_tokens: str = Field(default="", repr=False)
    api_url: str | None = Field(default=None, pattern=r"^https?://")
    api_token: str | None = Field(default=None, repr=False)
    log_level: LogLevel | None = None
    log_format: Literal["text", "json"] | None = None
    interaction_mode: InteractionMode | None = None

    @classmethod
    def load(cls) -> Self:
        try:
            return cls()
        except UnicodeError as error:
            raise ConfigError(f".env:1: the file must be readable UTF-8 text: {error}") from None
        except ValidationError as error:
            messages = (
                f"CORTEX_{str(detail['loc'][0]).upper()}: {detail['msg']}"
                for detail in error.errors()
            )
            raise ConfigError("\n".join(messages)) from None

    def parse_service_tokens(self) -> dict[str, frozenset[Scope]]:
        tokens = {}
        for entry_number, entry in enumerate(
            filter(str.strip, self.api_tokens.split(";")), start=1
        ):
            token, _, scopes = (part.strip() for part in entry.rpartition(":"))
            scope_names = {name.strip().lower() for name in scopes.split(",")}
            if len(token) < MIN_TOKEN_LENGTH or not scope_names <= set(Scope):
                raise ConfigError(
                    f"CORTEX_API_TOKENS: entry {entry_number} must be TOKEN:SCOPES, "
                    f"with a token of at least {MIN_TOKEN_LENGTH} characters "
                    f"and scopes from {', '.join(Scope)}."
                )
            tokens[token] = frozenset(map(Scope, scope_names))
        return tokens

    def require_service_tokens(self) -> dict[str, frozenset[Scope]]:
        if tokens := self.parse_service_tokens():
            return tokens
        raise ConfigError(
            "Set CORTEX_API_TOKENS, as TOKEN:read,write. The API always requires authentication."
        )


class FleetUrls(NamedTuple):
    database_url: str
    redis_url: str


def resolve_fleet_urls(settings: Settings, config: CortexConfig) -> FleetUrls | None:
    """Return the fleet's PostgreSQL and Redis URLs, or None in embedded mode."""
    database_url, redis_url = settings.database_url, settings.redis_url or _build_redis_url(config)
    if database_url and redis_url:
        return FleetUrls(database_url, redis_url)
    if database_url or redis_url:
        missing_variable = "CORTEX_REDIS_URL" if database_url else "CORTEX_DATABASE_URL"
        raise ConfigError(
            f"{missing_variable} is not set. A fleet needs both PostgreSQL and Redis; "
            "with neither, work runs in this process."
        )
    return None


def resolve_database_location(settings: Settings, config: CortexConfig) -> str | Path:
    """Return a PostgreSQL URL, or the path of a SQLite file."""
    if settings.database_url:
        return settings.database_url
    if not config.sqlite.enabled:
        raise ConfigError("`sqlite.enabled` is false, so CORTEX_DATABASE_URL must be set.")
    return config.sqlite.path or config.storage.base_path / SQLITE_FILE


def read_secret(variable: str, purpose: str) -> str:
    if value := os.environ.get(variable, "").strip():
        return value
    raise ConfigError(f"Set {variable} to {purpose}.", code="missing_secret")


def _build_redis_url(config: CortexConfig) -> str | None:
    redis = config.redis
    if not redis.enabled:
        return None
    credentials = ""
    if redis.password_env_var:
        password = read_secret(redis.password_env_var, "Redis's password")
        credentials = f":{quote(password, safe='')}@"
    scheme = "rediss" if redis.tls_enabled else "redis"
    return f"{scheme}://{credentials}{redis.host}:{redis.port}/{redis.db}"
