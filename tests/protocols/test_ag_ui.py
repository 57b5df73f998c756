"""The AG-UI endpoint, parsed with the SDK's models and checked against its client's event order."""

from uuid import uuid4

import pytest
from ag_ui import core
from pydantic import TypeAdapter

from harness.model import HttpErrorReply, StreamedReply, build_scores, build_task, build_tool_call
from tests.api.conftest import get_status_and_error_code
from tests.conftest import embedded_only

pytestmark = embedded_only
EVENT_ADAPTER = TypeAdapter(core.Event)
START_EVENT_TYPES = {"TEXT_MESSAGE_START", "TOOL_CALL_START", "STEP_STARTED"}
END_EVENT_TYPES = {"TEXT_MESSAGE_END", "TOOL_CALL_END", "STEP_FINISHED"}


class AgUiClient:
    def __init__(self, http, path="/ag-ui"):
        self.http, self.path, self.messages = http, path, {}

    def add_message(self, content):
        self.messages[message_id] = core.UserMessage(
            id=(message_id := uuid4().hex), content=content
        )
        return self

    async def post(self, run_id=None, thread_id="chat", **fields):
        messages, run_id = list(self.messages.values()), run_id or uuid4().hex
        run_input = core.RunAgentInput(
            thread_id=thread_id, run_id=run_id, messages=messages, **fields
        )
        return await self.http.post(self.path, content=run_input.model_dump_json(by_alias=True))

    async def run_agent(self, **fields):
        frames = (await self.post(**fields)).raise_for_status().text.split("\n\n")
        self.events = [
            EVENT_ADAPTER.validate_json(frame[6:]) for frame in frames if frame.startswith("data")
        ]
        first, *middle, last = self.events
        assert first.type == "RUN_STARTED" and last.type in ("RUN_FINISHED", "RUN_ERROR")
        self.open_subjects = set()
        for event in middle:
            self._check_event_order(event, event.type.value)
            self._apply_event(event)
        assert not self.open_subjects
        return last

    def _check_event_order(self, event, event_type):
        assert not event_type.startswith("RUN_") and not event.model_extra
        ids = (getattr(event, key, None) for key in ("step_name", "tool_call_id", "message_id"))
        subject = event_type[:4], next(filter(None, ids), None)
        if event_type in START_EVENT_TYPES:
            assert subject not in self.open_subjects
            self.open_subjects.add(subject)
        elif event_type in END_EVENT_TYPES:
            self.open_subjects.remove(subject)
        elif event_type in ("TEXT_MESSAGE_CONTENT", "TOOL_CALL_ARGS"):
            assert subject in self.open_subjects and event.delta

    def _apply_event(self, event):
        match event:
            case core.MessagesSnapshotEvent():
                self.messages = {message.id: message for message in event.messages}
            case core.TextMessageStartEvent(message_id=message_id):
                self.messages.setdefault(
                    message_id, core.AssistantMessage(id=message_id, content="")
                )
            case core.TextMessageContentEvent():
                self.messages[event.message_id].content += event.delta
            case core.ToolCallResultEvent(message_id=message_id, tool_call_id=tool_call_id):
                self.messages[message_id] = core.ToolMessage(
                    id=message_id, tool_call_id=tool_call_id, content=event.content
                )

    @property
    def message_contents(self):
        return [message.content for message in self.messages.values() if message.content]

    def filter_events(self, event_type):
        return [event for event in self.events if event.type == event_type]


def build_resume_entry(interrupt, payload):
    return core.ResumeEntry(interrupt_id=interrupt.id, status="resolved", payload=payload)


@pytest.fixture(autouse=True)
def _one_task(model):
    model.plan = [build_task("a")]


async def test_steps_calls_and_text_are_correct_after_a_stream_restart_and_a_rewrite(
    start_agent_server, model
):
    model.queue_responses("a", build_tool_call("read", key="oslo"))
    model.queue_responses(
        "synthesis", StreamedReply([{"content": "Cut "}, {"content": "off"}]), "A poor draft."
    )
    model.queue_responses("validation", build_scores(0.1))
    client = AgUiClient(await (await start_agent_server()).create_http_client()).add_message(
        "Report."
    )
    expected = ["Report.", "read gave {'key': 'oslo'}", "The answer."]

    assert (await client.run_agent(run_id="r")).outcome.type == "success"
    assert client.message_contents == expected
    assert {"Cut ", "poor "} <= {
        event.delta for event in client.filter_events("TEXT_MESSAGE_CONTENT")
    }
    assert [event.step_name for event in client.filter_events("STEP_STARTED")] == ["a"]
    assert [event.delta for event in client.filter_events("TOOL_CALL_ARGS")] == ['{"key": "oslo"}']

    await client.run_agent(run_id="r")  # As after a dropped connection.
    assert client.message_contents == expected and len(model.get_calls("planner")) == 1

    file = core.DocumentPart(source=core.DataSource(value="U2FsZXM=", mime_type="text/csv"))
    client.add_message([core.TextPart(text="Report on this."), file])
    await client.run_agent(context=[core.Context(description="Page", value="Stores")])
    assert len(client.filter_events("TEXT_MESSAGE_START")) == 1 and not client.filter_events(
        "MESSAGES_SNAPSHOT"
    )
    planner_prompt = model.get_calls("planner")[1].text
    assert all(
        fragment in planner_prompt for fragment in ("The answer.", "Page: Stores", "file-1.csv")
    )


async def test_questions_are_interrupts_that_only_their_user_resumes(
    start_agent_server, model, tools
):
    model.plan = [build_task("a"), build_task("b")]
    model.queue_responses("a", build_tool_call("ask_user", question="Which year?"))
    model.queue_responses("b", build_tool_call("send"))
    tool_servers = {"kit": {"permissions": {"ask": ["send"]}}}
    served = await start_agent_server(work={"human_in_loop": True}, tool_servers=tool_servers)
    ana, ben = [
        AgUiClient(await served.create_http_client(await served.create_token(name)))
        for name in ("ana", "ben")
    ]
    question, approval = (await ana.add_message("Report.").run_agent()).outcome.interrupts
    answers = [
        build_resume_entry(question, "2026"),
        build_resume_entry(approval, {"approved": True}),
    ]
    edited = build_resume_entry(approval, {"approved": True, "editedArgs": {}})

    assert (question.message, approval.reason) == ("Which year?", "confirmation")
    assert get_status_and_error_code(await ben.post(resume=answers)) == (404, "not_found")
    assert get_status_and_error_code(await ana.post(resume=answers, thread_id="other")) == (
        422,
        "invalid_request",
    )
    assert get_status_and_error_code(await ana.post(resume=[edited])) == (422, "invalid_answer")
    for _ in range(2):  # Resending the answers is idempotent.
        assert (await ana.run_agent(resume=answers)).outcome.type == "success"
    assert model.get_calls("a")[-1].results == ["2026"] and len(tools.get_calls("send")) == 1


async def test_cancelling_an_interrupt_cancels_its_session(start_agent_server, model):
    model.queue_responses("a", *[build_tool_call("ask_user", question="Which year?")] * 2)
    client = AgUiClient(
        await (await start_agent_server(work={"human_in_loop": True})).create_http_client()
    )

    async def build_cancellation():
        [question] = (await client.add_message("Report.").run_agent()).outcome.interrupts
        return [core.ResumeEntry(interrupt_id=question.id, status="cancelled")]

    assert (await client.run_agent(resume=await build_cancellation())).outcome.type == "cancelled"
    resume = await build_cancellation()
    assert (
        await client.add_message("Report on Rome instead.").run_agent(resume=resume)
    ).outcome.type == "success"


async def test_invalid_partial_failed_or_unauthorized_run_is_an_error(start_agent_server, model):
    model.set_response("validation", build_scores(0.1))
    served = await start_agent_server()
    client = AgUiClient(await served.create_http_client())

    assert get_status_and_error_code(await client.post()) == (422, "invalid_request")
    assert (await client.add_message("Report.").run_agent()).code == "validation_failed"
    assert client.message_contents == ["Report.", "The answer."]
    model.set_response("a", HttpErrorReply(400))
    assert (await client.add_message("Report again.").run_agent()).code == "tasks_failed"
    for token, expected_status in [
        (None, 401),
        ("reader", 403),
        (await served.create_token("ana"), 403),
    ]:
        other_client = AgUiClient(await served.create_http_client(token)).add_message("Report.")
        assert (
            await other_client.post(forwarded_props={"user_id": "ben"})
        ).status_code == expected_status
