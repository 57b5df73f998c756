"""The routes, one module per resource, and their shared dependencies."""

from typing import Annotated

from fastapi import Depends, Header, Request

from cortex_worker.base.text import Label
from cortex_worker.services import Services


async def _build_services(request: Request) -> Services:
    return Services(request.app.state.engine, request.state.actor)


ServicesDependency = Annotated[Services, Depends(_build_services)]
IdempotencyKey = Annotated[Label | None, Header()]
