"""The custom app of aegra.json, whose lifespan keeps the clients open."""

import calls
from fastapi import FastAPI

app = FastAPI(lifespan=calls.open_clients)
