"""Runs handlers (code nodes), and defines the `TaskContext` that they receive."""

import asyncio
import itertools
import json
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

from pydantic import JsonValue
from pydantic_core import to_jsonable_python

from cortex_worker.agents.context import StepContext
from cortex_worker.agents.prompting import ask_until_valid
from cortex_worker.agents.tasks.handoffs import delegate_to_agent
from cortex_worker.agents.tasks.output_validation import validate_output
from cortex_worker.agents.tasks.tool_calls import call_tool, check_permission, find_tool
from cortex_worker.base.errors import (
    UNSUPPRESSIBLE_ERROR_CODES,
    AttemptFailed,
    CortexError,
    Outage,
    ToolFailed,
)
from cortex_worker.base.text import replace_lone_surrogates, suggest_name, to_json
from cortex_worker.config.functions import call_function, get_function_name, run_on_loop
from cortex_worker.config.task_types import OutputFormat, TaskType
from cortex_worker.llm.request import Prompt, Role
from cortex_worker.models.calls import JournalNote, ToolResult
from cortex_worker.models.files import File, FileInfo
from cortex_worker.models.suspensions import DelegationPending, HumanInputRequired
from cortex_worker.tools.functions import run_for_tool_result, serialize_result
from cortex_worker.tools.spec import Tool, ToolCall


class HandlerInterrupt(BaseException):
    """Unwinds a handler whose step must wait or stop. `except Exception` does not catch it."""


def _takes_precedence(error: Exception, current_error: Exception) -> bool:
    """Return whether `error` replaces `current_error` as the handler's interruption.

    A child's question is deferred while another child runs, because that child's completion would
    withdraw the question.
    """
    is_child_question = (
        isinstance(current_error, HumanInputRequired) and current_error.timeout_seconds is None
    )
    return is_child_question and isinstance(error, DelegationPending) and error.seconds is None


class HandlerCalls:
    def __init__(self, ctx: StepContext) -> None:
        self.ctx, self._loop = ctx, asyncio.get_running_loop()
        self._call_counts: Counter[str] = Counter()
        self._in_flight_tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False
        self.interruption: Exception | None = None
        self.failed_calls: dict[str, Tool] = {}
        self.last_reply_key: str | None = None

    async def run_call[T](self, call_identity: object, call: Callable[[str], Awaitable[T]]) -> T:
        """Run `call` with a journal key that is stable across reruns.

        Callable from any event loop.
        """
        is_done, value = await run_on_loop(
            self._loop, self._run_on_worker_loop(call_identity, call)
        )
        if not is_done:
            raise HandlerInterrupt
        return value[0]

    async def _run_on_worker_loop[T](
        self, call_identity: object, call: Callable[[str], Awaitable[T]]
    ) -> tuple[bool, list[T]]:
        if self._is_closed or self.interruption:
            return False, []
        call_id = self.ctx.build_stable_id(to_json(call_identity))
        self._call_counts[call_id] += 1
        attempt_keys = (
            f"node/{call_id}/{self._call_counts[call_id]}/{index}" for index in itertools.count()
        )
        key = next(key for key in attempt_keys if self.ctx.journal.get(f"{key}/rejected") is None)
        task = asyncio.create_task(self._capture_interruption(call(key)))
        self._in_flight_tasks.add(task)
        task.add_done_callback(self._in_flight_tasks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        # Store a billed reply even if the handler is cancelled.
        value = await asyncio.shield(task)
        return bool(value), value

    async def _capture_interruption[T](self, call: Awaitable[T]) -> list[T]:
        try:
            return [await call]
        except Exception as error:
            is_final = isinstance(error, CortexError) and not isinstance(error, Outage)
            if is_final and getattr(error, "code", "") not in UNSUPPRESSIBLE_ERROR_CODES:
                raise  # The handler may catch it.
            if not self.interruption or _takes_precedence(error, self.interruption):
                self.interruption = error
            return []

    async def execute_tool(self, key: str, tool: Tool, arguments: dict[str, JsonValue]) -> str:
        if refusal_reason := check_permission(self.ctx, key, tool, arguments):
            self.failed_calls[key] = tool._replace(is_repeatable=False)
            raise ToolFailed(refusal_reason, code="tool_refused")
        result = await call_tool(self.ctx, key, tool, arguments)
        if result.is_error:
            self.failed_calls[key] = tool
            raise ToolFailed(f"The tool {tool} failed: {result.text}")
        return result.text

    async def supervise_handler[T](self, handler: Coroutine[Any, Any, T]) -> T:
        """Await `handler` and its in-flight calls, then raise the interruption of any of them."""
        try:
            outcome = await _capture_outcome(handler)
            self._is_closed = True
            await asyncio.gather(*self._in_flight_tasks, return_exceptions=True)
        finally:
            self._is_closed = True
            for task in self._in_flight_tasks:
                task.cancel()
        if self.interruption:
            raise self.interruption
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[0]

    async def reject_calls(self, *keys: str | None) -> None:
        """Mark the calls with `keys` as rejected, so that the next attempt repeats only those."""
        for key in filter(None, keys):
            await self.ctx.journal.record_entry(f"{key}/rejected", JournalNote(kind="rejected"))


async def _capture_outcome[T](handler: Coroutine[Any, Any, T]) -> list[T] | BaseException:
    try:
        return [await handler]
    except (Exception, SystemExit, HandlerInterrupt, BaseExceptionGroup) as error:  # noqa: BLE001
        return error


@dataclass(frozen=True)
class TaskContext:
    """A handler's inputs and operations.

    A handler may be rerun from its start. Calls made through this context are then replayed from
    the journal.
    """

    request: str
    instruction: str
    deps: dict[str, str]  # The outputs of the task's dependencies, keyed by task id.
    # The request's input files, with their extracted text.
    files: dict[str, str | None]
    item: Any  # Set under `for_each`, as is `index`.
    index: int | None
    task_name: str
    session_id: str
    user_id: str
    attempt: int
    _calls: HandlerCalls = field(repr=False)

    @property
    def memory(self) -> str:
        """The session's recalled facts, formatted for a prompt. Empty if there are none."""
        return self._calls.ctx.memory

    @property
    def input_refs(self) -> list[str]:
        return list(self._calls.ctx.step.depends_on)

    @property
    def context_hints(self) -> dict[str, JsonValue]:
        step = self._calls.ctx.step
        return {"type": step.type, "wave": step.wave, "queue": step.queue}

    async def llm(
        self,
        prompt: str,
        system: str | None = None,
        max_tokens: int | None = None,
        provider: str | None = None,
    ) -> str:
        """Return a complete reply from the task type's model, or from `provider` if it is set."""
        ctx = self._calls.ctx
        provider = provider or ctx.resources.config.task_types_by_name[ctx.step.type].llm_provider
        role_texts = (("system", system), ("user", prompt))
        messages = [
            {"role": role, "content": replace_lone_surrogates(text)}
            for role, text in role_texts
            if text is not None
        ]

        async def call_model(key: str) -> str:
            if provider and provider not in (
                known_providers := ctx.resources.config.llm_access.models
            ):
                raise CortexError(
                    f"No provider is named '{provider}'; {suggest_name(provider, known_providers)}",
                    code="no_model",
                )
            self._calls.last_reply_key = key
            return await ask_until_valid(
                ctx, key, Role.TASK, Prompt(messages, max_tokens=max_tokens), str, provider
            )

        return await self._calls.run_call(["llm", messages, max_tokens, provider], call_model)

    async def call_tool(self, server: str, tool: str, /, **arguments: Any) -> str:
        """Call an MCP tool and return its result text. Raises ToolFailed for an error result."""
        resources, json_arguments = self._calls.ctx.resources, to_jsonable_python(arguments)

        async def call_server(key: str) -> str:
            if server not in (known_servers := resources.config.tool_servers):
                raise CortexError(
                    f"No tool server is named '{server}'; {suggest_name(server, known_servers)}",
                    code="unknown_tool",
                )
            return await self._calls.execute_tool(
                key, find_tool(await resources.tools.list_tools([server]), tool), json_arguments
            )

        return await self._calls.run_call(
            ["tool", server, tool, sorted(json_arguments.items())], call_server
        )

    async def step(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *args: Any,
        idempotent: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Run `function`, a side effect, at most once.

        Return its result after a JSON round trip.
        """
        loop = asyncio.get_running_loop()

        async def run_function(_: ToolCall) -> ToolResult:
            try:
                return await run_for_tool_result(
                    partial(function, *args, **kwargs),
                    loop,
                    lambda value: to_json(to_jsonable_python(value)),
                )
            except Exception as error:  # noqa: BLE001 - It is raised in the handler as ToolFailed.
                return ToolResult(
                    text=replace_lone_surrogates(f"{type(error).__name__}: {error}"), is_error=True
                )

        tool = Tool("step", name, "", {}, idempotent, "allow", run_function)
        return json.loads(
            await self._calls.run_call(
                ["step", name], lambda key: self._calls.execute_tool(key, tool, {})
            )
        )

    async def ask_user(self, question: str, options: list[str] | None = None) -> str:
        """Return the user's answer. The task is suspended until then, and the handler is rerun."""
        ctx = self._calls.ctx

        async def get_answer(key: str) -> str:
            if not ctx.is_interactive:
                raise CortexError(
                    "`ask_user` requires `interaction_mode: interactive`; the session is in "
                    "`rpc` mode.",
                    code="no_answer",
                )
            return ctx.require_answer(
                ctx.build_question(key, question=question, options=options or [])
            )

        return await self._calls.run_call(["ask", question], get_answer)

    async def ask_agent(self, agent: str, request: str) -> str:
        """Return the answer of `agent`, which must be in `agent.handoffs`.

        The task is suspended until the answer is available, and the handler is then rerun.
        """
        ctx = self._calls.ctx

        async def delegate_request(key: str) -> str:
            if agent not in (known_agents := ctx.resources.config.agent.handoffs):
                message = (
                    f"'{agent}' is not in `agent.handoffs`; {suggest_name(agent, known_agents)}"
                )
                raise CortexError(message, code="unknown_agent")
            return await delegate_to_agent(ctx, key, agent, replace_lone_surrogates(request))

        return await self._calls.run_call(["agent", agent, request], delegate_request)

    async def read_file(self, path: str) -> bytes:
        """Read an input file by its name, or a file that a task created by TASK/NAME."""
        store = self._calls.ctx.store
        return (await self._calls.run_call(["read"], lambda _: store.read_file(path))).content

    async def save_file(self, name: str, content: bytes | str) -> FileInfo:
        file = File(name=name, content=content.encode() if isinstance(content, str) else content)
        return await self._calls.run_call(["save"], lambda _: self._calls.ctx.store.save_file(file))

    def wait[T](self, call: Coroutine[Any, Any, T]) -> T:
        """Run `call` from a synchronous handler, as in `ctx.wait(ctx.llm("…"))`."""
        return asyncio.run(call)


log = logging.getLogger(__name__)


async def run_handler(ctx: StepContext, task_type: TaskType, context_fields: dict[str, Any]) -> str:
    run_keys = (f"handler/{index}" for index in itertools.count())
    key = next(run_key for run_key in run_keys if ctx.journal.get(f"{run_key}/rejected") is None)
    calls = HandlerCalls(ctx)
    if not isinstance(result := ctx.journal.get(key), ToolResult):
        result = await _call_handler(task_type, TaskContext(**context_fields, _calls=calls), calls)
        # A suspension during output validation must not rerun the handler.
        if task_type.validation_notes:
            await ctx.journal.record_entry(key, result)
    try:
        return await validate_output(
            ctx, key, task_type.model_copy(update=result.arguments), result.text
        )
    except AttemptFailed:
        await calls.reject_calls(key, calls.last_reply_key)
        raise


async def _call_handler(
    task_type: TaskType, task_context: TaskContext, calls: HandlerCalls
) -> ToolResult:
    ctx, handler_name = calls.ctx, get_function_name(task_type.handler)
    call = partial(ctx.resources.handlers[task_type.name], task_context)
    try:
        match await calls.supervise_handler(call_function(call, ctx.caller_loop)):
            case tuple([str(text), str(output_format)]) if output_format in get_args(OutputFormat):
                return ToolResult(
                    text=serialize_result(text),
                    tool=handler_name,
                    arguments={"output_format": output_format},
                )
            case value:
                return ToolResult(text=serialize_result(value), tool=handler_name)
    except (Exception, SystemExit) as error:
        if error is calls.interruption:
            raise
        await calls.reject_calls(
            *calls.failed_calls, calls.last_reply_key if isinstance(error, AttemptFailed) else None
        )
        if isinstance(error, CortexError) and not isinstance(error, ToolFailed):
            raise
        log.warning("The handler %s failed", handler_name, exc_info=True)
        # A tool that reported an error may still have had a partial effect.
        can_retry = all(tool.is_repeatable for tool in calls.failed_calls.values())
        code = error.code if isinstance(error, ToolFailed) else "handler_failed"
        raise (AttemptFailed if can_retry else CortexError)(
            f"{type(error).__name__}: {error}", code=code
        ) from error
