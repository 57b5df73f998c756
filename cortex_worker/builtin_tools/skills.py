"""The `read_skill` tool, which loads a skill's instructions and files."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Sequence
from contextlib import suppress
from posixpath import normpath

from cortex_worker.base.errors import InvalidRequest
from cortex_worker.base.text import suggest_name
from cortex_worker.builtin_tools.context import create_builtin_tool
from cortex_worker.config.skills import SKILL_FILE, Skill
from cortex_worker.formats.text import decode_plain_text
from cortex_worker.tools.spec import Tool

INSTRUCTIONS_PREFIX = "<skill "
_MAX_LISTED_FILES = 100


def build_skill_tools(skills: Sequence[Skill]) -> list[Tool]:
    skills_by_name = {skill.name: skill for skill in skills}

    def read_skill(name: str, path: str | None = None) -> str:
        """Load a skill's instructions and list its files. With `path`, read one of those files."""
        if name not in skills_by_name:
            raise ValueError(
                f"There is no skill named '{name}'; {suggest_name(name, skills_by_name)}"
            )
        path = normpath(path or SKILL_FILE)
        return (
            _format_instructions(skills_by_name[name])
            if path == SKILL_FILE
            else _read_text_file(skills_by_name[name], path)
        )

    return [create_builtin_tool(read_skill, is_repeatable=True)] if skills else []


def _format_instructions(skill: Skill) -> str:
    files = sorted(
        (path for path in skill.files if path != SKILL_FILE), key=lambda path: path.count("/")
    )
    overflow_note = (
        f", and {len(files) - _MAX_LISTED_FILES} more" if len(files) > _MAX_LISTED_FILES else ""
    )
    parts = (
        f'{INSTRUCTIONS_PREFIX}name="{skill.name}">',
        skill.body or skill.description,
        skill.front_matter.compatibility and f"\nIt needs: {skill.front_matter.compatibility}",
        f"\nIts files: {', '.join(files[:_MAX_LISTED_FILES])}{overflow_note}" if files else None,
        "</skill>",
    )
    return "\n".join(filter(None, parts))


def _read_text_file(skill: Skill, path: str) -> str:
    content = skill.read_file(path)
    if b"\0" not in content or content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        with suppress(InvalidRequest):
            return decode_plain_text(content)
    raise ValueError(f"The file '{path}' is not text.")
