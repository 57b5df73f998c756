"""The configured headers, authentication and TLS settings of a tool server or remote agent."""

import ssl

import httpx2
from mcp.client.oauth import ClientCredentialsAuth

from cortex_worker.base.errors import ConfigError
from cortex_worker.config.settings import read_secret
from cortex_worker.config.tool_servers import RemoteAgent, Tls, ToolServer


class Credentials:
    def __init__(self, server_label: str, config: ToolServer | RemoteAgent) -> None:
        """Raises ConfigError for a missing secret or certificate."""
        self.headers, self._auth = dict(config.headers), config.auth
        self.verify = _build_tls_context(server_label, config.tls) if config.tls else True
        self.basic_auth: httpx2.Auth | None = None
        if auth := config.auth:
            self._secret = read_secret(auth.secret_variable, f"the secret for {server_label}")
            if auth.type == "bearer":
                self.headers["Authorization"] = f"Bearer {self._secret}"
            elif auth.type == "api_key":
                self.headers[auth.header] = self._secret
            elif auth.type == "basic":
                self.basic_auth = httpx2.BasicAuth(str(auth.username), self._secret)

    def build_auth(self, url: str) -> httpx2.Auth | None:
        """Return the authentication for `url`. An OAuth token is valid for only one URL."""
        if not (self._auth and self._auth.type == "oauth2"):
            return self.basic_auth
        return ClientCredentialsAuth(
            url,
            issuer=str(self._auth.issuer),
            client_id=str(self._auth.client_id),
            client_secret=self._secret,
            scopes=(self._auth.scope or "").split(),
            http_client_factory=lambda: httpx2.AsyncClient(verify=self.verify),
        )


def _build_tls_context(server_label: str, tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file)
    except OSError as error:
        raise ConfigError(
            f"The `tls` files for {server_label} cannot be loaded: {error}"
        ) from error
    return context
