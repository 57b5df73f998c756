import pytest
from pydantic import ValidationError

from cortex_worker.agents.tasks.output_validation import normalize_output
from cortex_worker.base.errors import AttemptFailed, InvalidRequest
from cortex_worker.config.task_types import TaskType
from cortex_worker.models.identity import Principal
from cortex_worker.models.questions import Question
from cortex_worker.tools.spec import build_function_spec


@pytest.mark.parametrize(
    ("output_format", "raw_output", "expected_output"),
    [
        ("json", 'Here: {"a": [1]} Enjoy.', '{"a": [1]}'),
        ("json", "```json\r\n[1, 2]\r\n```", "[1, 2]"),
        ("csv", 'Sure:\n```csv\na,b\n"1,5",2\n```', 'a,b\n"1,5",2'),
        ("code", "```python\nprint(1)\n```\n", "print(1)"),
        ("code", 'DOC = """\n```\nexample\n```\n"""', 'DOC = """\n```\nexample\n```\n"""'),
        ("md", "```\nkept\n```", "```\nkept\n```"),
    ],
)
def test_only_code_fences_and_surrounding_prose_are_stripped(
    output_format, raw_output, expected_output
):
    assert (
        normalize_output(TaskType(name="t", output_format=output_format), raw_output)
        == expected_output
    )


@pytest.mark.parametrize(
    ("output_format", "raw_output"),
    [
        ("json", '[{"a": 1}, {"a":'),
        ("json", '{"rows": oops, "inner": {"a": 1}}'),
        ("json", '{"a": NaN}'),
        ("json", '{"a": 1} or {"a": 2}'),
        ("csv", "a,b\n1,2,3"),
        ("csv", 'a,b\n1,"2'),
    ],
)
def test_malformed_output_is_rejected_and_not_partially_parsed(output_format, raw_output):
    with pytest.raises(AttemptFailed):
        normalize_output(TaskType(name="t", output_format=output_format), raw_output)


def test_schema_gets_missing_keywords_and_keeps_a_property_named_type():
    fields = {"type": {"type": "object"}, "items": {"type": "array"}}
    schema = {"$schema": "x", "anyOf": [{"properties": fields}]}

    assert build_function_spec("f", "", schema)["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "type": {"type": "object", "properties": {}},
            "items": {"type": "array", "items": {}},
        },
    }


def test_single_field_form_accepts_a_scalar_of_the_field_type():
    def build_form_question(field_type):
        schema = {"properties": {"n": {"type": field_type}}, "required": ["n"]}
        return Question(clarification_id="c", task_id="t", kind="form", question="?", form=schema)

    assert (
        build_form_question("integer").normalize_answer("7"),
        build_form_question("string").normalize_answer("7"),
    ) == (
        '{"n": 7}',
        '{"n": "7"}',
    )
    with pytest.raises(InvalidRequest, match="not of type 'integer'"):
        build_form_question("integer").normalize_answer("seven")


@pytest.mark.parametrize(
    ("principal_id", "principal_type"),
    [("system:x", "user"), ("x", "system"), ("agent:a b", "agent")],
)
def test_principal_id_must_match_the_principal_type(principal_id, principal_type):
    with pytest.raises(ValidationError):
        Principal(principal_id=principal_id, principal_type=principal_type)
