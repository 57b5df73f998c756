"""The service layer. The HTTP routes and the CLI both call it, so each operation exists once."""

from cortex_worker.admin.fleet import FleetService
from cortex_worker.admin.reports import ReportService
from cortex_worker.batches.service import BatchService
from cortex_worker.engine import Engine
from cortex_worker.learning.service import BlueprintService, DeltaService
from cortex_worker.memory.service import MemoryService
from cortex_worker.models.identity import Actor
from cortex_worker.schedules.service import ScheduleService
from cortex_worker.sessions.service import SessionService
from cortex_worker.teams.service import AgentService, AntService


class Services:
    """One service per resource, each restricted to the permissions of `actor`."""

    def __init__(self, engine: Engine, actor: Actor) -> None:
        self.sessions = SessionService(engine, actor)
        self.agents, self.ants = AgentService(engine, actor), AntService(engine, actor)
        self.batches = BatchService(engine, actor)
        self.schedules = ScheduleService(engine, actor)
        self.delta = DeltaService(engine, actor)
        self.blueprints = BlueprintService(engine, actor)
        self.memory = MemoryService(engine, actor)
        self.reports = ReportService(engine, actor)
        self.fleet = FleetService(engine, actor)
