"""A YAML patch modifies only the characters of the changed value."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cortex_api.editor.values import (
    copy_with_value,
    get_value,
    iter_leaves,
    parse_values,
    to_json_value,
)
from cortex_api.editor.yaml_patch import patch_yaml
from cortex_worker.base.errors import InvalidRequest

IRREGULAR_YAML = """\
---
# head
agent:
    name:   'A'   # who
    description: >  # what
        Folded
        text.
    # inside
    time:
    on: True

# models
llm: { a: 1,  b: [ x, "y" ], c: '${C}' }
types:
-   name: a
    after: []
# second
-   name: b
    args:
      - 1.10 # one
      - ~
end: |
  last
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=repr)
@pytest.mark.parametrize(
    ("path", "value", "old", "new"),
    [
        (("agent", "name"), "It's", "'A'", "'It''s'"),
        (("agent", "name"), "a\nb", "  'A'   # who", "|-   # who\n        a\n        b"),
        (
            ("agent", "description"),
            "No",
            ">  # what\n        Folded\n        text.",
            "'No'  # what",
        ),
        (("agent", "time", "x"), 5, "time:", "time:\n        x: 5"),
        (("agent", "new"), "#1", "True\n", "True\n    new: '#1'\n"),
        (("agent", "on"), None, "    on: True\n", ""),
        (("llm", "a"), "${A}, b", "a: 1", "a: '${A}, b'"),
        (("llm", "a"), None, "a: 1,  ", ""),
        (("llm", "a"), [{"k": 1}], "a: 1", "a: [{k: 1}]"),
        (("llm", "c"), None, ", c: '${C}'", ""),
        (("llm", "b", 2), "007", '"y"', "\"y\", '007'"),
        (("types", 0), None, "-   name: a\n    after: []\n", ""),
        (("types", 0, "name"), None, "name: a\n    after", "after"),
        (("types", 0, "after", 0), "b", "[]", "[b]"),
        (("types", 2), {"name": "c", "k": [1]}, "- ~\n", "- ~\n- name: c\n  k: [1]\n"),
        (("types", 1, "args", 0), "é", "1.10", "é"),
        (("more", "k"), True, "last\n", "last\n\nmore:\n    k: true\n"),
    ],
    ids=str,
)
def test_only_the_value_changes(path, value, old, new, newline):
    changed = patch_yaml(IRREGULAR_YAML.replace("\n", newline), path, value)

    assert changed == IRREGULAR_YAML.replace(old, new).replace("\n", newline)


def test_removing_the_last_key_of_a_section_preserves_surrounding_comments():
    text = "a:  # why\n  # how\n  b: 1\n\n# next\nc: 2"

    assert patch_yaml(text, ("a", "b"), None) == "a: {}  # why\n  # how\n\n# next\nc: 2"


def test_anchors_are_followed_or_overridden_but_never_broken():
    text = "a: &a\n  x: &x 1\n  y: 2\nb:\n  <<: *a\nc: *a\nd: *x\n"

    assert patch_yaml(text, ("a", "x"), 5) == text.replace("&x 1", "&x 5")
    assert patch_yaml(text, ("b", "y"), 5) == text.replace("<<: *a\n", "<<: *a\n  y: 5\n")
    assert patch_yaml(text, ("c", "y"), 5) == text.replace("c: *a", "c:\n  x: 1\n  y: 5")
    for path in (("a",), ("b", "y")):
        with pytest.raises(InvalidRequest, match="anchor"):
            patch_yaml(text, path, None)


def test_removing_an_explicit_key_removes_its_indicator():
    assert patch_yaml("a: {? b : 1, c: 2}\n", ("a", "b"), None) == "a: {c: 2}\n"


STRINGS = st.text(st.sampled_from("ab 1#:-,[]{}'\"\\\n\r\t\x85&*|é"), max_size=6)
VALUES = st.recursive(
    STRINGS | st.booleans() | st.integers(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(STRINGS, inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=settings().max_examples * 6 // 10)
@given(
    st.data(), st.sampled_from([IRREGULAR_YAML, "\ufeff" + IRREGULAR_YAML.replace("\n", "\r\n")])
)
def test_random_patches_parse_to_the_expected_values(data, text):
    for _ in range(3):
        values = to_json_value(parse_values(text))
        paths = {path[:n] for path, _ in iter_leaves(values) for n in range(1, len(path) + 1)}
        path = data.draw(st.sampled_from(sorted(paths, key=str)))
        if (current_value := get_value(values, path)) and isinstance(current_value, dict | list):
            path += data.draw(
                st.sampled_from([(), ("k" if isinstance(current_value, dict) else 9,)])
            )
        value = data.draw(st.none() | VALUES)
        text = patch_yaml(text, path, value)

        assert parse_values(text) == copy_with_value(values, path, value)
        assert "# head" in text and "# models" in text
        assert len(set(re.findall(r"\r?\n", text))) == 1
