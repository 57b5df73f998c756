"""Decides how many sessions each admission queue starts, fairly between users."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple


class AdmissionQueue(NamedTuple):
    """One user's queued sessions of one priority.

    `lane` is a batch id, or "" for single requests.
    """

    user_id: str
    priority: int
    queued: int
    lane: str = ""


def allocate_round_robin(
    queues: Sequence[AdmissionQueue],
    free_slots: int,
    running_by_user: Mapping[str, int],
    max_per_user: int,
) -> dict[AdmissionQueue, int]:
    """Divide `free_slots` by priority, then round-robin by user, then by each user's queues.

    `queues` must be sorted by priority and then by longest wait. The result is ordered by when each
    queue was last served.
    """
    session_counts = Counter(running_by_user)
    counts_by_queue: dict[AdmissionQueue, int] = {}
    for _, same_priority_queues in groupby(queues, key=lambda queue: queue.priority):
        queues_by_user: dict[str, deque[AdmissionQueue]] = {}
        for queue in same_priority_queues:
            queues_by_user.setdefault(queue.user_id, deque()).append(queue)
        rotation = deque(queues_by_user.values())
        while rotation and free_slots > 0:
            user_queues = rotation.popleft()
            queue = user_queues.popleft()
            if (
                counts_by_queue.get(queue, 0) < queue.queued
                and session_counts[queue.user_id] < max_per_user
            ):
                counts_by_queue[queue] = counts_by_queue.pop(queue, 0) + 1
                session_counts[queue.user_id] += 1
                free_slots -= 1
                user_queues.append(queue)
                rotation.append(user_queues)
            elif user_queues:
                rotation.appendleft(user_queues)
    return counts_by_queue


def allocate_to_idle_users(
    queues: Sequence[AdmissionQueue], running_by_user: Mapping[str, int]
) -> dict[AdmissionQueue, int]:
    """Allocate one single request to each user with no running session, when no slot is free.

    Admission capacity is freed only when a whole session ends, which may take long, whereas a
    worker slot for one step is freed soon.
    """
    single_request_queues = (
        queue for queue in queues if not queue.lane and queue.user_id not in running_by_user
    )
    return {queue: 1 for queue in single_request_queues if queue.priority == queues[0].priority}
