"""The `tool_servers` and `remote_agents` sections: connections, credentials and permissions."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, model_validator

from cortex_worker.config.section import (
    EnvVarName,
    LocalPath,
    Seconds,
    Section,
    Url,
    build_field_error,
)

Permission = Literal["allow", "ask", "deny"]

_REQUIRED_AUTH_KEYS = {
    "bearer": ("token_env_var",),
    "api_key": ("key_env_var",),
    "basic": ("username", "password_env_var"),
    "oauth2": ("client_id", "client_secret_env_var", "issuer"),
}


class Auth(Section):
    type: Literal["bearer", "api_key", "basic", "oauth2"]
    token_env_var: EnvVarName | None = None
    key_env_var: EnvVarName | None = None
    header: str = "X-API-Key"
    username: str | None = None
    password_env_var: EnvVarName | None = None
    client_id: str | None = None
    client_secret_env_var: EnvVarName | None = None
    issuer: Url | None = None
    """The URL of the OAuth 2 authorization server. The client secret is sent only to this
    server."""
    scope: str | None = None

    @model_validator(mode="after")
    def _validate_required_keys(self) -> Self:
        for key in _REQUIRED_AUTH_KEYS[self.type]:
            if getattr(self, key) is None:
                raise build_field_error(f"`{self.type}` requires `{key}`", "type")
        return self

    @property
    def secret_variable(self) -> str:
        key = next(key for key in _REQUIRED_AUTH_KEYS[self.type] if key.endswith("_env_var"))
        return str(getattr(self, key))


class Tls(Section):
    ca_file: LocalPath | None = None
    """The certificate of a private certificate authority, trusted instead of the system's."""
    cert_file: LocalPath | None = None
    """A client certificate, for mutual TLS."""
    key_file: LocalPath | None = None


class Connection(Section):
    timeout_seconds: Seconds = 60
    """Timeout for starting or connecting to the server, and listing its tools."""
    read_timeout_seconds: Seconds = 300
    """Timeout for one tool call."""
    retry_for_seconds: float = Field(default=120, ge=0)
    """How long a task retries a server that is down or busy."""


def matches_tool_pattern(tool_name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(tool_name, pattern) for pattern in patterns)


class Permissions(Section):
    """Glob patterns of tool names. `deny` takes precedence, then `ask`, then `allow`.

    A tool that matches no pattern is denied.
    """

    allow: tuple[str, ...] = ("*",)
    ask: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()

    def get_permission(self, tool_name: str) -> Permission:
        if matches_tool_pattern(tool_name, self.deny):
            return "deny"
        if matches_tool_pattern(tool_name, self.ask):
            return "ask"
        return "allow" if matches_tool_pattern(tool_name, self.allow) else "deny"


class ToolServer(Section):
    transport: Literal["stdio", "http", "sse"] | None = None
    """`stdio`, `http` for Streamable HTTP, or the older `sse`. If unset, it is inferred from `url`
    or `command`."""
    url: Url | None = None
    """The URL of an HTTP server that is already running."""
    headers: dict[str, str] = {}
    """Additional HTTP headers for each request."""
    command: str | None = None
    """The command of a stdio server that each worker starts, such as `mcp-server-git`."""
    args: tuple[str, ...] = ()
    """The arguments of `command`, one per list item."""
    env: dict[str, str] = {}
    """Environment variables for `command`."""
    working_dir: LocalPath = Field(default=Path(), validate_default=True)
    """The working directory of `command`. The default is the directory of the config file."""
    description: str = ""
    capability_hints: tuple[str, ...] = ()
    """A task type whose `capability_hint` is in this list gets this server."""
    auth: Auth | None = None
    tls: Tls | None = None
    connection: Connection = Connection()
    idempotent_tools: tuple[str, ...] = ()
    """Patterns of tools that are safe to repeat, although the server does not mark them as such."""
    permissions: Permissions = Permissions()

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if (self.url is None) == (self.command is None):
            raise build_field_error("set exactly one of `url` and `command`")
        if self.transport and (self.transport == "stdio") != (self.url is None):
            raise build_field_error(
                "`stdio` requires `command`; `http` and `sse` require `url`", "transport"
            )
        inapplicable_keys = (
            {"args", "env", "working_dir"} if self.url else {"headers", "auth", "tls"}
        )
        for key in inapplicable_keys & self.model_fields_set:
            raise build_field_error(
                f"`{key}` has no effect with `{'url' if self.url else 'command'}`", key
            )
        return self

    @property
    def is_legacy_sse(self) -> bool:
        """Whether the server uses the legacy SSE transport.

        Users also set `sse` for `/mcp` URLs, which serve Streamable HTTP.
        """
        path = urlsplit(self.url or "").path.rstrip("/")
        if self.transport is None:
            return path.endswith("/sse")
        return self.transport == "sse" and not path.endswith("/mcp")


class RemoteAgent(Section):
    url: Url
    """The URL of the agent's card, or the base URL that serves /.well-known/agent-card.json."""
    description: str
    """The remote agent's purpose. The model receives this text, and nothing from the agent's
    card."""
    headers: dict[str, str] = {}
    """Additional HTTP headers for each request."""
    auth: Auth | None = None
    tls: Tls | None = None
    send_files: bool = False
    """Also sends the files attached to the session's request."""
    timeout_seconds: Seconds = 3600
    """How long the remote agent may work after each message."""
    read_timeout_seconds: Seconds = 60
    """Timeout for one request to the remote agent."""
    retry_for_seconds: float = Field(default=120, ge=0)
    """How long a message is retried while the remote agent is down."""
