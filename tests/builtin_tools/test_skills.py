import re
from pathlib import Path

import pytest

from cortex_worker.base.errors import ConfigError
from cortex_worker.config.loader import load_config
from cortex_worker.config.schema import CortexConfig
from harness.fleet import run_cortex, write_config
from harness.model import ScriptedReply, build_task, build_tool_call
from harness.servers import require_bubblewrap
from harness.tool_loops import build_long_tool_result, build_tool_loop
from harness.tools import build_tool_definition
from tests.conftest import call_or_skip, embedded_only

AUDIT_AGENT = {"skills": ["audit"]}


def write_skill(name, body="", files=None, extra_front_matter="", skills_directory="skills"):
    front_matter = (
        f"---\nname: {name}\ndescription: >\n  How to\n  {name}.\n{extra_front_matter}---\n"
    )
    for path, content in {"SKILL.md": front_matter + body, **(files or {})}.items():
        (file := Path(skills_directory, name, path)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(skills_directory, name, "SKILL.md").resolve()


def build_read_calls(*paths):
    return ScriptedReply(calls=[("read_skill", {"name": "audit", "path": path}) for path in paths])


@embedded_only
async def test_skill_is_disclosed_progressively(start_agent, model):
    write_skill("audit", "Count ${HOME} twice.", {"notes/tax.md": "Größe\r\n".encode("utf-16")})
    model.plan = [build_task("a")]
    model.queue_responses(
        "a", build_tool_call("read_skill", name="audit"), build_read_calls("./notes/tax.md")
    )
    agent = await start_agent(agent=AUDIT_AGENT)
    session = await agent.run_session()
    planner, (first, second, third) = model.get_calls("planner")[0], model.get_calls("a")

    for call in (planner, first):
        assert "\naudit: How to audit.\n" in call.text and "twice" not in call.text
    assert second.results == [
        '<skill name="audit">\nCount ${HOME} twice.\n\nIts files: notes/tax.md\n</skill>'
    ]
    assert (third.results[1], session.status) == ("Größe\n", "completed")


@embedded_only
async def test_prompts_do_not_mention_skills_if_none_is_configured(start_agent, model):
    write_skill("audit")
    await (await start_agent()).run_session()

    assert model.calls and not any("skill" in str(call.body).lower() for call in model.calls)


@embedded_only
async def test_read_skill_is_restricted_to_the_skills_own_files(start_agent, model, tmp_path):
    (secret := tmp_path / "secret").write_text("PRIVATE")
    files = {".env": "PRIVATE", ".git/config": "PRIVATE", "swapped": "", "a.bin": b"\x89\0"}
    skill_directory = write_skill("audit", files=files).parent
    for name, target in {"out": secret, "up": tmp_path, "env": ".env"}.items():
        (skill_directory / name).symlink_to(target)
    agent = await start_agent(agent=AUDIT_AGENT)
    (skill_directory / "swapped").unlink()
    (skill_directory / "swapped").symlink_to(secret)
    paths = ("../../secret", str(secret), "out", "up/secret", "env", "a\0", *files)
    model.queue_responses(
        "a", build_read_calls(*paths), build_tool_call("read_skill", name="../skills/audit")
    )
    await agent.run_session(tasks=[build_task("a")])
    results = model.get_calls("a")[-1].results

    assert [text[:7] for text in results] == ["Error: "] * (len(paths) + 1)
    assert "PRIVATE" not in str(results)


@embedded_only
async def test_allowed_tools_does_not_bypass_approval(start_agent, model, tools):
    write_skill("audit", extra_front_matter="allowed-tools: send\n")
    model.queue_responses(
        "a", build_tool_call("read_skill", name="audit"), build_tool_call("send", key="k")
    )
    agent = await start_agent(
        agent=AUDIT_AGENT, tool_servers={"kit": {"permissions": {"ask": ["send"]}}}
    )
    await agent.run_session(tasks=[build_task("a")], interaction_mode="rpc")

    assert "needs approval" in model.get_calls("a")[-1].results[1] and not tools.calls


@embedded_only
async def test_skill_scripts_run_in_the_sandbox(start_agent, model):
    call_or_skip(require_bubblewrap)
    write_skill("audit", files={"scripts/count": "#!/bin/sh\nls -A skills/audit", ".env": "K=V"})
    model.queue_responses("a", build_tool_call("run_bash", command="skills/audit/scripts/count"))
    agent = await start_agent(
        agent=AUDIT_AGENT, work={"capability_hint": "bash"}, code_sandbox={"enabled": True}
    )
    await agent.run_session(tasks=[build_task("a")])

    assert model.get_calls("a")[-1].results[0].split() == ["SKILL.md", "scripts"]


@embedded_only
async def test_skill_instructions_are_kept_after_compaction(start_agent, model, tools):
    write_skill("audit", "Count twice.")
    tools.tools = [build_tool_definition("read")]
    tools.set_response("read", build_long_tool_result)
    model.queue_responses(
        "a", build_tool_call("read_skill", name="audit"), build_tool_call("read", key="1")
    )
    model.set_response("a", build_tool_loop(12))
    agent = await start_agent(
        agent=AUDIT_AGENT | {"compaction": {"after_tokens": 2000}},
        work={"react": {"max_iterations": 20}},
    )
    await agent.run_session(tasks=[build_task("a")])

    assert "<notes>" in model.get_calls("a")[-1].text
    assert {call.text.count("Count twice.") for call in model.get_calls("task")[1:]} == {1}


def test_skill_name_is_resolved_in_parent_directories_up_to_the_root(tmp_path):
    root, agent_directory = tmp_path / "team", tmp_path / "team/agents/clerk"
    agent_skill = write_skill("audit", skills_directory=agent_directory / "skills")
    _, root_skill = (
        write_skill(name, skills_directory=root / "skills") for name in ("audit", "tax")
    )
    write_skill("beyond")

    def resolve_skill_directories(*skills, **context):
        agent = {"name": "A", "description": "", "skills": skills}
        raw_config = {
            "agent": agent,
            "llm_access": {"default": {"provider": "local", "model": "m"}},
        }
        config = CortexConfig.model_validate(
            raw_config, context={"folder": agent_directory, **context}
        )
        return [skill.directory for skill in config.agent.skills]

    assert resolve_skill_directories("audit", "tax", root=root) == [
        agent_skill.parent,
        root_skill.parent,
    ]
    assert resolve_skill_directories("../../skills/tax/SKILL.md", "./skills/audit/") == [
        root_skill.parent,
        agent_skill.parent,
    ]
    for name, context in (("beyond", {"root": root}), ("tax", {})):
        with pytest.raises(ValueError, match=f"there is no skills/{name}/SKILL.md"):
            resolve_skill_directories(name, **context)


@pytest.mark.parametrize(
    ("second_skill", "expected_message"),
    [
        ("adit", "did you mean 'audit'?"),
        ("skills/audit", "also named 'audit'"),
        ("bare", "skills/bare/SKILL.md:2: description: this key is required"),
        ("vast", "over the limit of 1,000 files and 20 MiB"),
        (".", "must not contain the config"),
        ({"name": "audit"}, "a skill's name or its path"),
    ],
)
def test_skill_config_error_includes_the_line_number(
    second_skill, expected_message, tmp_path, model
):
    Path("SKILL.md").write_text(write_skill("audit").read_text())
    write_skill("bare").write_text("---\nname: bare\n---\n")
    with write_skill("vast").with_name("data").open("w") as file:
        file.truncate(20 * 2**20)

    with pytest.raises(
        ConfigError, match=rf"yaml:6: agent.skills.1: .*{re.escape(expected_message)}"
    ):
        load_config(write_config(tmp_path, model, agent={"skills": ["audit", second_skill]}))


def test_skill_outside_the_agent_directory_passes_dry_run_but_fails_publish(tmp_path, model):
    write_skill("audit", extra_front_matter="allowed-tools: [send]\nof-another-product: 1\n")
    (agent_directory := tmp_path / "agent").mkdir()
    path = write_config(agent_directory, model, agent={"skills": ["../skills/audit"]})
    dry_run_result, publish_result = (
        run_cortex(tmp_path, *arguments, "--config", path)
        for arguments in (["dry-run"], ["publish", "package"])
    )

    assert re.search("✓ skill audit: 1 file in .*`allowed-tools` is ignored", dry_run_result.stdout)
    assert (
        publish_result.returncode == 2
        and f"Copy it to {agent_directory}/skills" in publish_result.stderr
    )
