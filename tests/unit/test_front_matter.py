from pathlib import Path

import pytest

from cortex_worker.base.errors import ConfigError
from cortex_worker.config import yaml_file
from cortex_worker.config.section import Section

DOCUMENT = "---\nname: Café\nnote: |\n  a\n  ---\n---\n\nOne ${X}\n\n---\nTwo\n"


class FrontMatter(Section):
    name: str
    note: str = ""


def parse_document(content):
    Path("a.md").write_bytes(content.encode() if isinstance(content, str) else content)
    return yaml_file.read_markdown_model(Path("a.md"), FrontMatter)


@pytest.mark.parametrize(
    "content",
    [
        DOCUMENT,
        DOCUMENT.replace("\n", "\r\n").encode("utf-8-sig"),
        DOCUMENT.replace("\n", "\r").encode("utf-16"),
        "\n \t\n" + DOCUMENT.replace("---\nname", "--- \t\nname"),
    ],
)
def test_encodings_line_endings_and_whitespace_do_not_change_the_result(content):
    assert parse_document(content) == (
        FrontMatter(name="Café", note="a\n---\n"),
        "One ${X}\n\n---\nTwo",
    )


def test_variables_are_expanded_only_if_an_environment_is_passed():
    assert parse_document("---\nname: ${X}\n---") == (FrontMatter(name="${X}"), "")
    Path("a.md").write_text("---\nname: ${X}\n---\n${X}")
    assert yaml_file.split_front_matter(Path("a.md"), {"X": "x"})[1:] == ({"name": "x"}, "${X}")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("# Title\n---\nname: a\n---\n", "1: the file must start with"),
        ("---\nname: a\n\nBody\n", "1: a second line of `---`"),
        ("---\n---\n", "1: expected keys"),
        ("\n\n---\nname: a\nnot: b\n---\n", "5: not: unknown key; did you mean 'note'"),
        ("---\nname: a\nnote: a: b\n---\n", "3: .* quote text that has `: `"),
        ("---\nname: Café\n---\n".encode("cp1252"), "2: the text is not valid Unicode"),
    ],
)
def test_front_matter_error_includes_the_line_number(content, expected_message):
    with pytest.raises(ConfigError, match=f"^a.md:{expected_message}"):
        parse_document(content)
