"""The `schedules` section.

It matches the HTTP API's format, except that a batch's items are read from a file at each due time.
"""

from cortex_worker.config.section import LocalPath, Section
from cortex_worker.models.batches import BatchOptions, FileOptions
from cortex_worker.models.schedules import ScheduleOptions


class BatchFile(Section, BatchOptions, FileOptions, frozen=True):
    file: LocalPath


class ScheduleConfig(Section, ScheduleOptions, frozen=True):
    batch: BatchFile | None = None
