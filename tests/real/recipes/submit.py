"""submitit. The arguments are options for sbatch, such as colo-mem=41G."""

import sys

import submitit
from common import fit

executor = submitit.AutoExecutor("logs", cluster="slurm")
options = {name: value or True for name, _, value in (word.partition("=") for word in sys.argv[1:])}
executor.update_parameters(gpus_per_node=1, timeout_min=10, slurm_additional_parameters=options)
print(f"result={executor.submit(fit, 0.01).result()}")
