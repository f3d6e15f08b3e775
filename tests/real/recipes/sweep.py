"""An Optuna sweep that goes on where it was."""

import optuna
from common import fit

study = optuna.create_study(study_name="rates", storage="sqlite:///sweep.db", load_if_exists=True)
done = [trial.params for trial in study.get_trials(states=[optuna.trial.TrialState.COMPLETE])]
for params in ({"rate": rate} for rate in (0.001, 0.003, 0.01)):
    if params not in done:
        study.enqueue_trial(params)
        study.optimize(lambda trial: fit(trial.suggest_float("rate", 1e-4, 1)), n_trials=1)
complete = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
print(f"result={[trial.value for trial in complete]}")
