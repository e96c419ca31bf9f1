"""Twelve steps under a framework, with accumulation, mixed precision, validation and checkpoints.

It prints the totals that the hook gives along the way.
"""

import sys

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

DATA = [{"x": torch.ones(2) * n} for n in range(16)]


def lightning():
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch, _):
            return self.layer(batch["x"]).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    loader = torch.utils.data.DataLoader(DATA, batch_size=2)
    saving = lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True)
    options = {"accumulate_grad_batches": 2, "precision": "bf16-mixed", "logger": False, "callbacks": saving}
    trainer = lightning.Trainer(max_epochs=3, **options)
    trainer.fit(Net(), loader, loader)
    return trainer.global_step


def transformers():
    import transformers

    class Net(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 3}
    phases = {"eval_strategy": "epoch", "save_strategy": "epoch", "report_to": "none"}
    options = transformers.TrainingArguments("out", use_cpu=True, bf16=True, **batches, **phases)
    return transformers.Trainer(Net(2, 1), options, train_dataset=DATA, eval_dataset=DATA).train().global_step


def note_total(*_):
    totals.add(sys.modules["_tensorshare_totals"].progress.total())


totals = set()
register_optimizer_step_post_hook(note_total)
steps = {"lightning": lightning, "transformers": transformers}[sys.argv[1]]()
print("\nsteps:", steps, "of", *totals)
