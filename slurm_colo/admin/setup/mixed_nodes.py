"""What a site must be like for its GPU models to become node features, as mixed nodes need."""

from collections.abc import Mapping

from slurm_colo.admin.setup.conffile import Conf
from slurm_colo.model import ColoError


def check(slurm: Conf, models: Mapping[str, set[str]]) -> list[str]:
    """`models`: of each mixed node's GPUs. Returns notes for the admin, or else raises."""
    renamed = set().union(*models.values())
    for name, own in models.items():
        if len(own) > 1:
            raise ColoError(
                f"{name} has GPUs of several models ({', '.join(sorted(own))}), so with mixed "
                "nodes a job that names one could get another; use --no-mixed"
            )
    for model in sorted(renamed):
        if slurm.lists("AccountingStorageTRES", f"gres/gpu:{model}"):
            raise ColoError(
                f"with mixed nodes, limits and billing on gres/gpu:{model} would match no job; "
                "move them to gres/gpu and take it out of AccountingStorageTRES, or use --no-mixed"
            )
    return [
        "Jobs that are queued now and name a GPU model need their request given again afterwards, "
        f"as in `scontrol update JobId=J Gres=gpu:{min(renamed)}:1`."
    ]
