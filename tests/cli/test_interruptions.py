import json
import os
import pty
import re
import signal
import threading
from contextlib import suppress

import pytest

from harness.fleet import CORTEX_EXECUTABLE, build_clean_environment, run_cortex, write_config
from harness.model import build_task, build_tool_call
from harness.servers import ManagedProcess
from harness.waiting import wait_until
from harness.web import BlockedResponse


@pytest.fixture
def start_terminal_run(tmp_path):
    """A function that starts `cortex run` on a pseudo-terminal.

    The process has its output in `.output`, and `.send_input(text)` types into it.
    """
    primary_fd, secondary_fd = pty.openpty()
    processes = []

    def start_run():
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), secondary_fd)
        environment = build_clean_environment(TERM="xterm", COLUMNS="100")
        process = ManagedProcess([CORTEX_EXECUTABLE, "run", "Go."], env=environment, **streams)
        process.output, process.send_input = (
            bytearray(),
            lambda text: os.write(primary_fd, text.encode()),
        )
        process.get_session_id = lambda: re.search(rb"session (\w{32})", process.output)[1].decode()

        def read_output():
            with suppress(OSError):
                while chunk := os.read(primary_fd, 65_536):
                    process.output += chunk

        threading.Thread(target=read_output, daemon=True).start()
        processes.append(process)
        return process

    yield start_run
    for process in processes:
        process.kill_group()
    os.close(secondary_fd)
    os.close(primary_fd)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill-9"])
def test_resume_completes_an_interrupted_run(start_terminal_run, tmp_path, model, signal_number):
    write_config(tmp_path, model)
    hold = model.queue_responses("c", BlockedResponse())
    process = start_terminal_run()
    wait_until(lambda: hold.blocked_count and b"wave 1" in process.output)
    early_resume = run_cortex(tmp_path, "sessions", "resume", process.get_session_id())
    process.send_signal(signal_number)
    exit_code = process.wait(30)
    result = run_cortex(tmp_path, "sessions", "resume", "--json", process.get_session_id())

    assert early_resume.returncode == 1 and "still running" in early_resume.stderr
    assert exit_code == (1 if signal_number == signal.SIGINT else -signal_number)
    assert (result.returncode, json.loads(result.stdout)["status"]) == (0, "completed")
    assert [call.task or call.role for call in model.calls[3:]] == [
        "c",
        "c",
        "synthesis",
        "validation",
    ]


def test_terminal_prompts_for_approval_and_renders_the_answer(
    start_terminal_run, tmp_path, model, tools
):
    write_config(tmp_path, model, tools, tool_servers={"kit": {"permissions": {"ask": ["send"]}}})
    model.plan = [build_task("a")]
    model.queue_responses("a", build_tool_call("send", key="boss"))
    model.set_response("synthesis", "It was **sent**.")
    process = start_terminal_run()
    wait_until(lambda: b'"key": "boss"' in process.output)
    process.send_input("perhaps\n")
    wait_until(lambda: b"Answer 'approve' or 'deny'" in process.output)
    process.send_input("1\n")

    assert (process.wait(30), len(tools.calls)) == (0, 1)
    wait_until(lambda: b"It was \x1b[1msent" in process.output)


def test_question_left_unanswered_at_eof_can_be_answered_later(start_terminal_run, tmp_path, model):
    write_config(tmp_path, model, work={"human_in_loop": True})
    model.plan = [build_task("a")]
    model.queue_responses("a", build_tool_call("ask_user", question="Which year?"))
    process = start_terminal_run()
    wait_until(lambda: b"Which year?" in process.output)
    process.send_input("\x04")
    assert process.wait(30) == 1
    non_interactive_resume = run_cortex(tmp_path, "sessions", "resume", process.get_session_id())
    result = run_cortex(tmp_path, "sessions", "answer", process.get_session_id(), "2026")

    assert (
        non_interactive_resume.returncode == 1
        and "cortex sessions answer" in non_interactive_resume.stderr
    )
    assert (result.returncode, result.stdout) == (0, "The answer.\n")
    assert model.get_calls("a")[1].results == ["2026"]


def test_approval_is_denied_without_a_terminal(tmp_path, model, tools):
    write_config(tmp_path, model, tools, tool_servers={"kit": {"permissions": {"ask": ["*"]}}})
    model.queue_responses("a", build_tool_call("send"))
    run_cortex(tmp_path, "run", "Go.")

    assert (
        "the session is not interactive" in model.get_calls("a")[1].results[0] and not tools.calls
    )


def test_another_process_can_cancel_an_embedded_run(start_terminal_run, tmp_path, model):
    write_config(tmp_path, model)
    hold = model.queue_responses("c", BlockedResponse())
    process = start_terminal_run()
    wait_until(lambda: hold.blocked_count)

    assert (
        run_cortex(tmp_path, "sessions", "cancel", process.get_session_id()).stdout == "cancelled\n"
    )
    assert process.wait(30) == 1
