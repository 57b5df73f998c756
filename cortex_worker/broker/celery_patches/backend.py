"""The Redis result backend, used only to count a chord's members."""

import logging
from functools import cached_property
from typing import Any

from celery.backends.redis import RedisBackend, SentinelBackend
from kombu.exceptions import OperationalError

from cortex_worker.base.internals import require_attributes
from cortex_worker.broker.celery_patches.message import DirectSignature

log = logging.getLogger(__name__)

require_attributes(
    RedisBackend,
    *("apply_chord", "add_to_chord", "set_chord_size", "on_chord_part_return"),
    *("on_task_call", "add_pending_result", "remove_pending_result"),
)

_ADD_MEMBERS_SCRIPT = """
for _, member in ipairs(ARGV) do redis.call('SADD', KEYS[1], member) end
redis.call('EXPIRE', KEYS[1], 86400)
"""
_REMOVE_MEMBER_SCRIPT = (
    "return redis.call('SREM', KEYS[1], ARGV[1]) == 1 and redis.call('EXISTS', KEYS[1]) == 0"
)


class ChordCounter(RedisBackend):
    """Stores a chord as the set of its unfinished members. Removing the last sends the callback.

    Celery's implementation stores the results, which are already in the database here, and needs
    six more round trips per chord.
    """

    @cached_property
    def _scripts(self) -> dict[str, Any]:
        return {
            source: self.client.register_script(source)
            for source in (_ADD_MEMBERS_SCRIPT, _REMOVE_MEMBER_SCRIPT)
        }

    def _run_script(self, script: str, group_id: str, *members: str) -> Any:
        return self._scripts[script]([self.get_key_for_group(group_id)], members)

    def apply_chord(self, header_result_args: Any, body: Any, **_: Any) -> None:
        group_id, members = header_result_args
        self._run_script(_ADD_MEMBERS_SCRIPT, group_id, *(member.id for member in members))

    def add_to_chord(self, group_id: str, result: Any) -> None:
        self._run_script(_ADD_MEMBERS_SCRIPT, group_id, result.id)

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        pass

    def on_chord_part_return(self, request: Any, *args: Any, **kwargs: Any) -> None:
        """Remove the member even if it failed, because its step's row records the outcome."""
        try:
            if self._run_script(_REMOVE_MEMBER_SCRIPT, request.group, request.id):
                DirectSignature(request.chord, app=self.app).apply_async()
        except (*self.connection_errors, *self.channel_errors, OperationalError) as error:
            log.debug("Could not update a chord; maintenance will advance its session: %s", error)

    # These are no-ops: no caller waits for a Celery result, and Celery would leak one subscription
    # per member.

    def on_task_call(self, producer: Any, task_id: str) -> None:
        pass

    def add_pending_result(self, result: Any, *args: Any, **kwargs: Any) -> Any:
        return result

    def remove_pending_result(self, result: Any) -> Any:
        return result


class SentinelChordCounter(ChordCounter, SentinelBackend):
    pass
