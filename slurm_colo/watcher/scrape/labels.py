"""Which of a metric's series are about inference, by their labels."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from slurm_colo.client._paths import is_inference
from slurm_colo.model import Endpoint

_PATHS = "handler", "path", "route", "endpoint", "uri", "url", "http_route", "http_target"
_METHODS = "method", "http_method", "http_request_method"
_STATUSES = "status", "status_code", "code", "http_status_code", "http_response_code"
_VERBS = "GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"


def counts(labels: Mapping[str, str], endpoint: Endpoint) -> bool:
    """False for our own scrapes, health checks and the like, unless the user chose them."""
    if not all(
        fnmatchcase(labels.get(name, ""), pattern) == wanted
        for name, wanted, pattern in endpoint.labels
    ):
        return False
    if any(wanted and name in _PATHS for name, wanted, _ in endpoint.labels):
        return True
    method = _first(labels, _METHODS).upper()
    path = _first(labels, _PATHS)
    path = path and "/" + path.strip("/")
    own = "/" + endpoint.path.strip("/")
    return path != own and is_inference(method if method in _VERBS else "GET", path)


def failed(labels: Mapping[str, str]) -> bool:
    return _first(labels, _STATUSES).startswith(("4", "5"))


def _first(labels: Mapping[str, str], names: Iterable[str]) -> str:
    return next((labels[name] for name in names if name in labels), "")
