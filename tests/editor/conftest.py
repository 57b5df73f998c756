from pathlib import Path

import pytest
from starlette.testclient import TestClient

from cortex_api.editor.app import create_app
from cortex_api.editor.auth import EditorTokens
from cortex_api.editor.draft import Draft
from harness.fleet import build_clean_environment

CONFIG_PATH, ENV_PATH = Path("cortex.yaml"), Path(".env")
BASE_YAML = """\
# Our agent.
agent:
  name: Café  # Do not rename.
  description: Tests.

llm_access:
  default: {provider: openai, model: m}
"""


class EditorClient(TestClient):
    """Calls the editor's server as its page does, and records every response body."""

    def __init__(self, **environment):
        self.tokens, self.received_text = EditorTokens(), ""
        draft = Draft(CONFIG_PATH, BASE_YAML, build_clean_environment(**environment))
        app = create_app(draft, self.tokens, lambda: None, lambda: None)
        super().__init__(app, "http://127.0.0.1:7801")

    def sign_in(self):
        response = self.post(
            "/api/enter", headers={"Authorization": f"Bearer {self.tokens.link_token}"}
        )
        self.headers["Authorization"] = f"Bearer {response.json()['token']}"
        self.state = {"version": 0}
        self.call_route("draft")
        return self

    def call_route(self, route, **body):
        method = "GET" if route in ("draft", "review") else "POST"
        url = f"/api/{route}?version={self.state['version']}"
        response = self.request(method, url, json=body or None)
        self.received_text += response.text
        if response.is_error:
            raise EditorRequestError(response.json()["error"]["message"])
        if route != "trials":
            self.state = response.json()
        return response.json()

    def edit_value(self, dotted_path, value, **extra_fields):
        path = [int(part) if part.isdigit() else part for part in dotted_path.split(".")]
        return self.call_route("edits", where=path, value=value, **extra_fields)

    def save_config(self):
        self.call_route("review")
        self.call_route("save")
        return CONFIG_PATH.read_bytes().decode(errors="replace")

    @property
    def blocking_errors(self):
        blocking = (error for error in self.state["faults"] if error["blocks"])
        return {".".join(map(str, error["where"])): error["message"] for error in blocking}


class EditorRequestError(Exception):
    pass


def open_editor(text=BASE_YAML, encoding="utf-8", **environment):
    CONFIG_PATH.write_bytes(text.encode(encoding))
    return EditorClient(**environment).sign_in()


def expect_rejection(match):
    return pytest.raises(EditorRequestError, match=match)
