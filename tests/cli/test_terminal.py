import gzip
import json

import pytest

from cortex_api import AsyncClient
from cortex_api.cli.files import open_input_lines
from cortex_api.cli.output.sessions import print_answer
from cortex_api.cli.output.terminal import format_json
from cortex_worker.base.errors import ConfigError, ErrorInfo
from cortex_worker.config.settings import Settings, load_env_file


@pytest.mark.parametrize("padding", ["", " a" * 100_000], ids=["styled", "long"])
def test_answer_cannot_inject_terminal_control_sequences(padding, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    print_answer(f"\x1b[2J <http://a/%1B[2J> <http://a/%C2%9B2J> &#x202e; Done.{padding}")
    output = capsys.readouterr().out

    assert "Done." in output and not any(
        sequence in output for sequence in ("\x1b[2J", "\x9b", "\u202e")
    )


def test_printed_json_escapes_control_characters_and_preserves_values():
    text = format_json(ErrorInfo(code="é", message="\x9b2J\x7f\u202e"))

    assert text.replace("\n", "").isprintable() and "é" in text
    assert json.loads(text)["message"] == "\x9b2J\x7f\u202e"


@pytest.mark.parametrize("encode_content", [bytes, gzip.compress])
def test_import_detects_gzip_by_content_not_file_name(encode_content, tmp_path):
    (path := tmp_path / "backup.gz.1").write_bytes(encode_content("\ufeffä\r\nb".encode()))
    with open_input_lines(path) as lines:
        assert list(lines) == ["ä\n", "b"]


@pytest.mark.parametrize("line", ["CORTEX_REDIS_URL: secret", 'KEY="secret', "set KEY=secret"])
def test_malformed_env_line_is_rejected_without_quoting_it(line, tmp_path):
    (tmp_path / ".env").write_text(f"# Keys\r\n\r\n{line}\r\n")
    with pytest.raises(ConfigError, match=r"^\.env:3: expected NAME=value, with any quote closed$"):
        load_env_file()


def test_wrong_encoding_and_curly_quotes_in_settings_are_reported(tmp_path):
    (tmp_path / ".env").write_text("CORTEX_LOG_LEVEL=INFO\n", "utf-16")
    with pytest.raises(ConfigError, match=r"\.env:1: .*UTF-8"):
        Settings.load()
    with pytest.raises(ConfigError, match="curly quote"):
        AsyncClient("http://127.0.0.1", "\u201ctoken\u201d")
