"""Runs the host's shell commands in a guest: a line of JSON each way, on a virtual serial port."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

# A busy guest's clock falls behind, and munge allows only 300 s between two hosts.
_MOST_BEHIND_S = 120


def answer(request):
    if time.time() < request["clock"] - _MOST_BEHIND_S:
        time.clock_settime(time.CLOCK_REALTIME, request["clock"])
    reply = {"id": request["id"], "status": 0, "output": ""}
    if request["script"]:
        with tempfile.TemporaryFile() as output:  # a background process would hold a pipe open
            reply["status"] = subprocess.run(
                ["sh", "-ec", request["script"]],
                input=request["stdin"].encode(),
                stdout=output,
                stderr=output,
                cwd="/root",
            ).returncode
            output.seek(0)
            reply["output"] = output.read().decode(errors="replace")
    return reply | {"clock": time.time()}


port = os.open(next(Path("/dev").glob("vport*")), os.O_RDWR)
with os.fdopen(port, "rb") as requests, os.fdopen(port, "wb") as replies:
    while True:
        if line := requests.readline():
            replies.write(json.dumps(answer(json.loads(line))).encode() + b"\n")
            replies.flush()
        else:  # the host is not connected
            time.sleep(0.5)
