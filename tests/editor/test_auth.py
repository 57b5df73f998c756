"""Only the browser that opened the one-time link is authenticated."""

import pytest

from tests.editor.conftest import EditorClient, open_editor


def test_link_token_is_single_use_and_valid_only_for_sign_in():
    editor = EditorClient()
    link_headers = {"Authorization": f"Bearer {editor.tokens.link_token}"}
    assert editor.post("/api/enter").status_code == 401
    assert editor.get("/api/draft", headers=link_headers).status_code == 401
    editor.sign_in()

    assert editor.post("/api/enter", headers=link_headers).status_code == 401
    assert editor.get("/api/draft", headers=link_headers).status_code == 401
    assert editor.get("/api/draft").status_code == 200


def test_every_route_needs_the_token():
    editor = open_editor()
    del editor.headers["Authorization"]
    paths = editor.app.openapi()["paths"]
    status_codes = {
        editor.request(method, path).status_code for path in paths for method in paths[path]
    }

    assert len(paths) > 5 and status_codes == {401}


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example:7801"},
        {"Host": "localhost.example", "Origin": "http://localhost.example"},
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:8080"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_cross_origin_request_is_rejected_even_with_the_token(headers):
    editor = open_editor()

    assert editor.post("/api/finish", headers=headers).status_code == 403
    assert editor.get("/", headers=headers).status_code == 403
    assert "frame-ancestors 'none'" in editor.get("/").headers["Content-Security-Policy"]
