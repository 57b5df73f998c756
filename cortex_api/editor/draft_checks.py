"""Tests a draft in a subprocess, which isolates its environment variables and imports."""

import asyncio
import json
import signal
import sys
from contextlib import suppress

from pydantic import TypeAdapter

from cortex_api.editor.draft import Draft
from cortex_api.editor.values import KeyPath, format_key_path
from cortex_worker.admin.diagnostics import Check
from cortex_worker.base.errors import InvalidRequest

TIME_LIMIT_SECONDS = 90
_GRACE_SECONDS = 5
_CHECKS_ADAPTER = TypeAdapter(list[Check])


async def run_draft_checks(draft: Draft, key_path: KeyPath) -> list[Check]:
    """Test the model or tool server at `key_path`, or the whole config if `key_path` is empty."""
    match key_path:
        case () | ("llm_access", "default") | ("llm_access", "providers", _) | ("tool_servers", _):
            pass
        case _:
            raise InvalidRequest("Only a model, a tool server or the whole config can be tested.")
    subject, redact = format_key_path(key_path) or "config", draft.redact
    if issues := [issue for issue in draft.issues if issue.where[: len(key_path)] == key_path]:
        return [
            Check(subject=format_key_path(issue.where), ok=False, detail=redact(issue.message))
            for issue in issues
        ]
    request = {"path": str(draft.path), "text": draft.text, "where": key_path}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "cortex_api.editor.draft_check_process"),
        env=draft.variables.all,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        async with asyncio.timeout(TIME_LIMIT_SECONDS):
            stdout, stderr = await process.communicate(json.dumps(request).encode())
    except TimeoutError:
        return [Check(subject=subject, ok=False, detail=f"Timed out after {TIME_LIMIT_SECONDS} s.")]
    finally:
        await _terminate_process(process)
    if not stdout:
        last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return [
            Check(
                subject=subject, ok=False, detail=redact(f"The test process crashed. {last_line}")
            )
        ]
    checks = _CHECKS_ADAPTER.validate_json(stdout)
    return [check.model_copy(update={"detail": redact(check.detail)}) for check in checks]


async def _terminate_process(process: asyncio.subprocess.Process) -> None:
    """Stop `process`. SIGINT is sent first, so that it can stop the tool servers it started."""
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        with suppress(ProcessLookupError, TimeoutError):
            process.send_signal(signal_number)
            await asyncio.wait_for(process.wait(), _GRACE_SECONDS)
