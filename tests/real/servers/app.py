"""A FastAPI server whose requests take as long as they ask."""

import os
import time

from fastapi import FastAPI
from prometheus_fastapi_instrumentator import Instrumentator

app = FastAPI()
if "APP_METRICS" in os.environ:
    Instrumentator().instrument(app).expose(app)
else:
    from slurm_colo import client

    app.add_middleware(client.Middleware)


@app.get("/health")
def health():
    return "ok"


@app.post("/embed")
def embed(question: dict):
    time.sleep(question["seconds"])
    return [0.0] * 384
