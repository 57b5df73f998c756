import json
import shutil
import zipfile
from pathlib import Path

import pytest

from harness.fleet import run_cortex
from harness.model import build_tool_call
from tests.teams.conftest import get_calling_agent
from tests.test_docs import ROOT, use_model

LANGUAGE_FACT = {"scope": "user", "entity": "", "key": "language", "text": "Writes in Portuguese."}


@pytest.fixture
def help_desk_directory(model):
    directory = Path(shutil.copytree(ROOT / "examples/help-desk", "desk"))
    use_model(directory / "cortex.yaml", model)
    return directory


def test_the_help_desk_routes_hands_off_and_remembers(help_desk_directory, model, agent_scripts):
    turns = [
        build_tool_call("look_up", number=1002),
        build_tool_call("ask_writer", request="We replace the helmet."),
    ]
    agent_scripts["support"] = lambda call: [*turns, call.results[-1:]][len(call.results)]
    agent_scripts["mechanic"] = "Ajuste o cabo."
    model.queue_responses("router", {"agent": "support"}, {"agent": "mechanic"})
    model.set_response(
        "memory", lambda call: {"facts": [LANGUAGE_FACT] * ("to me in Port" in call.text)}
    )

    def run_request(request, user_id):
        process = run_cortex(help_desk_directory, "run", "--json", "--user", user_id, request)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    first_session = run_request("Order 1002 is scratched. Write to me in Portuguese.", "ana")
    assert (first_session["agent"], first_session["response"]) == ("support", '["writer says so."]')
    assert "Helmet" in model.get_calls("answer")[1].results[0]
    assert run_request("My gears skip.", "ana")["agent"] == "mechanic"
    last_call = model.get_calls("answer")[-1]
    assert get_calling_agent(last_call) == "mechanic" and "Writes in Portuguese." in last_call.text


def test_team_passes_dry_run_and_is_packaged_with_all_agent_files(help_desk_directory):
    assert "✓ support: skill refunds" in run_cortex(help_desk_directory, "dry-run").stdout
    assert run_cortex(help_desk_directory, "publish", "package").returncode == 0
    [wheel] = help_desk_directory.glob("dist/*.whl")
    packaged_paths = {name.partition("/agent/")[2] for name in zipfile.ZipFile(wheel).namelist()}
    assert packaged_paths >= {
        str(path.relative_to(help_desk_directory))
        for path in help_desk_directory.glob("agents/**/*.[pm][yd]")
    }
