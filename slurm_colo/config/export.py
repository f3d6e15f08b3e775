"""The [export] settings: the services' Prometheus metrics."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

_Port = Annotated[int, Meta(ge=0, le=65535)]  # 0: any free port


class ExportSettings(Struct, frozen=True, forbid_unknown_fields=True):
    enabled: bool = True
    host: Annotated[str, Meta(min_length=1)] = "127.0.0.1"  # an empty one would mean every address
    dispatcher_port: _Port = 6831
    watcher_port: _Port = 6832
    targets_dir: str | None = None  # each service leaves its address here, for file_sd_configs
    job_series: Literal["auto", "always", "never"] = "auto"  # auto: unless PrivateData hides jobs
