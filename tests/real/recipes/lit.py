"""Lightning saves on SIGUSR1, requeues its job and resumes, all by itself."""

import lightning
import torch
from common import data, digest, linger


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch, _):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def on_train_batch_start(self, *_):
        linger()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


lightning.seed_everything(0)
model = Model()
trainer = lightning.Trainer(
    max_steps=200, accelerator="cpu", logger=False, enable_progress_bar=False
)
trainer.fit(model, torch.utils.data.DataLoader([data()], batch_size=None))
print(f"result={trainer.global_step} {digest(model)}")
