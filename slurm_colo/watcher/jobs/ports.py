"""A port for each inference job, so that the servers of one node do not clash."""

import random
import socket
from collections.abc import Collection
from contextlib import suppress

_TRIES = 200


def free_port(first: int, last: int, given: Collection[int]) -> int | None:
    """`given` to other jobs, which may not listen yet.

    It is drawn at random, so that a client of a job that has ended seldom meets the next job.
    """
    ports = [port for port in range(first, last + 1) if port not in given]
    for port in random.sample(ports, min(len(ports), _TRIES)):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
    return None
