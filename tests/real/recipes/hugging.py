"""The Hugging Face Trainer under a lease. Like most such scripts, it exits with 0 when it stops."""

import signal
from pathlib import Path

import torch
from common import data, digest, linger
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed


class SaveOnSignal(TrainerCallback):
    def __init__(self):
        self.told = False
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "told", True))

    def on_step_end(self, args, state, control, **_):
        linger()
        if self.told:
            control.should_save = control.should_training_stop = True


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def forward(self, inputs, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layer(inputs), labels)}


set_seed(0)
rows = [{"inputs": inputs, "labels": labels} for inputs, labels in zip(*data(), strict=True)]
arguments = TrainingArguments("saved", max_steps=320, use_cpu=True, disable_tqdm=True)
trainer = Trainer(Model(), arguments, train_dataset=rows, callbacks=[SaveOnSignal()])
trainer.train(resume_from_checkpoint=any(Path("saved").glob("checkpoint-*")))
Path("model").write_text(f"result={trainer.state.global_step} {digest(trainer.model)}\n")
