"""Checks that the reference tables in docs/ and the code list the same names.

A table is selected by its first header cell, and only its first column is compared.
"""

import ast
import json
import re
from typing import get_args, get_origin

import click
import pytest
from pydantic_core import PydanticUndefined, to_jsonable_python

from cortex_api.cli import cortex
from cortex_api.http.app import create_app
from cortex_api.protocols.a2a import routes as a2a
from cortex_api.protocols.ag_ui import routes as ag_ui
from cortex_worker import CortexConfig, EventType
from cortex_worker.config.section import Section
from cortex_worker.config.settings import Settings
from tests.conftest import embedded_only
from tests.test_docs import PAGES, ROOT

GLOBAL_OPTIONS = {"--config", "--app", "--json"}  # Documented once, at the top of cli.md.


def parse_tables(page):
    """Yield the first header cell and the body rows of each table on `page`."""
    for table in re.findall(r"(?:^\|.*\n)+", PAGES[page], re.MULTILINE):
        header, _, *rows = (re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines())
        yield header[0].strip(), rows


def find_rows(header, page):
    return [
        row for table_header, rows in parse_tables(page) if table_header == header for row in rows
    ]


def find_code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def find_documented_names(header, page):
    return {name for row in find_rows(header, page) for name in find_code_spans(row[0])}


def assert_same_names(implemented, documented):
    missing = "\n  ".join(sorted(implemented - documented)) or "-"
    stale = "\n  ".join(sorted(documented - implemented)) or "-"
    assert implemented
    assert implemented == documented, f"Not in the docs:\n  {missing}\nNot in the code:\n  {stale}"


def format_key(key, default):
    """Return `key = default`, or only `key` if the default is missing or empty."""
    value = None if default is PydanticUndefined else to_jsonable_python(default)
    if value in (None, "", []) or (isinstance(value, dict) and not any(value.values())):
        return key
    return f"{key} = {json.dumps(value).replace('"', '')}"


def list_section_keys(section, prefix=""):
    for name, field in section.model_fields.items():
        nested_keys = list(list_nested_keys(field.annotation, f"{prefix}{name}."))
        yield from nested_keys or [format_key(prefix + name, field.default)]


def list_nested_keys(annotation, prefix):
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield from list_section_keys(annotation, prefix)
    item_prefix = f"{prefix}NAME." if get_origin(annotation) is dict else prefix
    for type_argument in get_args(annotation):
        yield from list_nested_keys(type_argument, item_prefix)


def parse_keys(cell):
    """Yield the keys in `cell`, formatted as by `format_key`. `.b` after `a.x` means `a.b`."""
    parent = ""
    for key, default in re.findall(r"`([^`]+)`(?: = (`[^`]*`|\[.*?]|[^\s,]+))?", cell):
        if key.startswith("."):
            key = parent + key
        else:
            parent = key.rpartition(".")[0]
        yield f"{key} = {default.strip('`').removeprefix('./')}" if default else key


def test_config_keys_and_defaults_match_the_docs():
    """A header names the section of its keys. In configuration.md, `Key` means the top level."""
    implemented, documented = set(list_section_keys(CortexConfig)), set()
    for page in PAGES:
        for header, rows in parse_tables(page):
            if (page, header) == ("configuration.md", "Key"):
                prefixes = [""]
            else:
                prefixes = [f"{section}." for section in parse_keys(header)]
            for prefix in prefixes:
                if any(key.startswith(prefix) for key in implemented):
                    documented |= {prefix + key for row in rows for key in parse_keys(row[0])}

    assert_same_names(implemented, documented)


def test_environment_variables_match_the_docs():
    implemented = {f"CORTEX_{name.upper()}" for name in Settings.model_fields}

    assert_same_names(implemented, find_documented_names("Variable", "configuration.md"))


def list_usages(group, *parent_names):
    """Yield each command under `group`, and the command followed by each of its options."""
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from list_usages(command, *parent_names, name)
            continue
        yield (command_path := " ".join([*parent_names, name]))
        options = {flag for param in command.params for flag in param.opts if flag.startswith("-")}
        yield from (f"{command_path} {option}" for option in options - GLOBAL_OPTIONS)


def test_commands_and_options_match_the_docs():
    """An upper-case name, such as PAGE_OPTIONS, expands to its row of the `Group` table."""
    option_groups = {find_code_spans(row[0])[0]: row[1] for row in find_rows("Group", "cli.md")}
    documented = set()
    for usage in find_documented_names("Command", "cli.md"):
        command = re.match(r"[a-z-]+( [a-z][a-z-]*)*", usage)[0]
        expanded_usage = re.sub(r"[A-Z_]+", lambda match: option_groups.get(match[0], ""), usage)
        options = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", expanded_usage)) - GLOBAL_OPTIONS
        documented |= {command, *(f"{command} {option}" for option in options)}

    assert_same_names(set(list_usages(cortex)), documented)


def parse_routes(cell):
    """Yield each `METHOD /path` in `cell`.

    A span without a method reuses the previous method. `/b` after `/v1/x/a` means `/v1/x/b`.
    """
    method = path = ""
    for span in find_code_spans(cell):
        span_method, span_path = re.match(r"([A-Z]*) ?([^?]*)", span).groups()
        is_absolute = span_method or span_path.startswith("/v1/")
        method = span_method or method
        path = span_path if is_absolute else path.rpartition("/")[0] + span_path
        yield f"{method} {path}"


def expand_enum_parameter(path, operation):
    """Return one path per value of an enum path parameter, or `[path]` if there is none."""
    for parameter in operation.get("parameters", ()):
        if parameter["in"] == "path" and (values := parameter["schema"].get("enum")):
            return [path.replace(f"{{{parameter['name']}}}", value) for value in values]
    return [path]


def strip_parameter_names(routes):
    return {re.sub(r"\{.*?}", "{}", route) for route in routes}


@embedded_only
@pytest.mark.filterwarnings("ignore:Duplicate Operation ID")
async def test_routes_match_the_docs(start_agent):
    app = create_app((await start_agent(workers=0)).engine, {})
    for protocol in (a2a, ag_ui):  # The app excludes these routers from its OpenAPI document.
        app.include_router(protocol.router)
    implemented = (
        f"{method.upper()} {expanded_path}"
        for path, operations in app.openapi()["paths"].items()
        for method, operation in operations.items()
        for expanded_path in expand_enum_parameter(path, operation)
    )
    rows = find_rows("Route", "http-api.md")
    documented = (route for row in rows for route in parse_routes(row[0]))

    assert_same_names(strip_parameter_names(implemented), strip_parameter_names(documented))


def test_event_types_match_the_docs():
    assert_same_names(set(map(str, EventType)), find_documented_names("Type", "http-api.md"))


def find_error_codes(nodes):
    """Yield each string that is assigned or passed as `code`, except to `NoticeEvent`."""
    expressions, constants = [], {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name("code")], value):
                expressions.append(value)
            case ast.Assign([ast.Name(name)], ast.Constant() as value) if name.isupper():
                constants[name] = value
            case ast.Call(function, _, keywords) if getattr(function, "id", "") != "NoticeEvent":
                expressions += (keyword.value for keyword in keywords if keyword.arg == "code")
    while expressions:
        match expressions.pop():
            case ast.Constant(str(code)):
                yield code
            case ast.IfExp(_, if_true, if_false):
                expressions += if_true, if_false
            case ast.Name(name) if name in constants:
                expressions.append(constants[name])


def test_error_codes_match_the_docs():
    sources = (path.read_text() for path in ROOT.glob("cortex_*/**/*.py"))
    code_pattern = re.compile(r"\bcode ?=|^[A-Z_]+ = \"", re.MULTILINE)
    trees = (ast.parse(source) for source in sources if code_pattern.search(source))
    nodes = (node for tree in trees for node in ast.walk(tree))

    assert_same_names(set(find_error_codes(nodes)), find_documented_names("Code", "errors.md"))
