import json
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.fleet import CORTEX_EXECUTABLE, build_clean_environment, run_cortex, write_config
from harness.model import HttpErrorReply, build_scores, build_task, build_tool_call
from harness.servers import ManagedProcess
from harness.waiting import wait_until
from harness.web import BlockedResponse
from tests.test_docs import ROOT, use_model

COMPARISON_ARGUMENTS = ("eval", "cases.csv", "--against", "other/cortex.yaml")


@pytest.fixture(autouse=True)
def _evaluation_cases(tmp_path, model):
    """Write the cases and two configs. The `cheap` model fails every square above 11."""
    rows = "".join(f"Square {number}.,{number * number}\n" for number in range(11, 18))
    Path("cases.csv").write_text(f"request,expected\n{rows}")
    model.plan = [build_task("a")]
    model.set_response("synthesis", answer_square)
    write_config(tmp_path, model)
    (other_directory := tmp_path / "other").mkdir()
    write_config(other_directory, model, llm_access={"default": {"model": "cheap"}})


def answer_square(call):
    number = int(re.search(r"Square (\d+)", call.text)[1])
    return (
        "No idea." if call.body["model"] == "cheap" and number > 11 else f"It is {number * number}."
    )


def test_case_passes_only_if_completed_with_all_expected_and_no_forbidden_facts(tmp_path, model):
    Path("cases.csv").write_text(
        "custom_id,request,expected,forbidden\nright,Square 2.,4,\nhalf,Square 3.,9; SECRET,\n"
        "hedged,Square 4.,16,is\npartial,Square 5.,25,\nfailed,Square 6.,36,\necho,Square 1.,1,\n"
    )
    prices = {"prices": {"input": 1000, "output": 1000}}
    write_config(tmp_path, model, llm_access={"default": prices})
    model.set_response(
        "validation", lambda call: build_scores(0.4 if "Square 5" in call.text else 0.9)
    )
    model.set_response(
        "a", lambda call: HttpErrorReply(400) if "Square 6" in call.text else "Done."
    )
    process = run_cortex(tmp_path, "eval", "cases.csv", "--json")
    [run] = json.loads(process.stdout)["runs"]
    cases = {case["custom_id"]: case for case in run["cases"]}
    completed_call_count = len(model.calls) - 1

    assert process.returncode == 1 and "would pass these cases: echo\n" in process.stderr
    assert [custom_id for custom_id, case in cases.items() if case["right"]] == ["right", "echo"]
    assert (cases["half"]["missing"], cases["hedged"]["forbidden"]) == (["SECRET"], ["is"])
    assert (cases["partial"]["status"], cases["partial"]["missing"]) == ("partial", [])
    assert (run["right"], run["completed"], run["scored"], run["mean_score"]) == (2, 4, 5, 0.8)
    assert (run["total_tokens"], run["cost_usd"]) == (
        100 * completed_call_count,
        pytest.approx(completed_call_count / 10),
    )
    assert run["median_seconds"] > 0
    assert not any("SECRET" in call.text for call in model.calls)


def test_interrupted_comparison_resumes_without_repeating_completed_calls(tmp_path, model):
    hold = BlockedResponse("Done.")
    model.set_response("a", lambda call: hold if call.body["model"] == "cheap" else "Done.")
    first_process = ManagedProcess(
        [CORTEX_EXECUTABLE, *COMPARISON_ARGUMENTS], cwd=tmp_path, env=build_clean_environment()
    )
    wait_until(lambda: hold.blocked_count == 7, 60)
    first_process.send_signal(signal.SIGINT)
    first_process.send_signal(signal.SIGTERM)  # Ends the shutdown grace period.
    assert first_process.wait(60) == 1
    hold.release()
    process = run_cortex(tmp_path, *COMPARISON_ARGUMENTS)

    assert process.returncode == 1 and "Resuming the interrupted evaluation" in process.stderr
    assert "7 of 7 (100%)" in process.stdout and "1 of 7 (14%)" in process.stdout
    assert (
        "gains 0 and loses 6: -85.7 points" in process.stdout and "It is worse." in process.stdout
    )
    assert len(model.calls) == 2 * 7 * 4 + 7


def test_invalid_second_config_is_rejected_before_any_model_call(tmp_path, model):
    Path("other/cortex.yaml").write_text("agnet: {}")
    process = run_cortex(tmp_path, *COMPARISON_ARGUMENTS)

    assert process.returncode == 2 and "cortex.yaml:1" in process.stderr and not model.calls


def test_example_cases_match_the_example_servers_data(model, monkeypatch):
    # Simulates an activated virtual environment.
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    example_directory = Path(shutil.copytree(ROOT / "examples/sales-eval", "sales"))
    use_model(example_directory / "single.yaml", model)

    def look_up_revenue(call):
        if call.results:
            return " ".join(call.results)
        return build_tool_call("revenue", store="Oslo", month="January")

    model.set_response("task", look_up_revenue)
    model.set_response(
        "synthesis", lambda call: re.search(r"Oslo's revenue in \w+ was \d+", call.text)[0]
    )
    generator_process = subprocess.run(
        [sys.executable, example_directory / "make_cases.py"], capture_output=True
    )
    process = run_cortex(
        example_directory, "eval", "cases.csv", "--app", "single.yaml", "--json", "--at-least=0.25"
    )
    correct_case_ids = [
        case["custom_id"]
        for case in json.loads(process.stdout)["runs"][0]["cases"]
        if case["right"]
    ]

    assert (
        process.returncode == 0
        and generator_process.stdout == (example_directory / "cases.csv").read_bytes()
    )
    assert correct_case_ids == ["one-1", "one-3", "chain-1"] and "Repeating" not in process.stderr
