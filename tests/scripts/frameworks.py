"""Twelve steps under a framework, with accumulation, mixed precision, validation and checkpoints."""

import sys

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

DATA = [{"x": torch.ones(2) * n} for n in range(16)]


def lightning(calls=0, optimizers=1, resumed=None, **options):
    """With `calls`, the optimization is manual, and each batch calls each optimizer that often."""
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(2, 1) for _ in range(optimizers))
            self.automatic_optimization = not calls

        def validation_step(self, batch, _):
            return self.layers[0](batch["x"]).square().mean()

        def training_step(self, batch, index):
            for optimizer in self.trainer.strategy._lightning_optimizers * calls:
                optimizer.step()
            return self.validation_step(batch, index)

        def configure_optimizers(self):
            return [torch.optim.Adam(layer.parameters()) for layer in self.layers]

    loader = torch.utils.data.DataLoader(DATA, batch_size=2)
    saving = lightning.pytorch.callbacks.ModelCheckpoint("out", save_last=True)
    usual = {"max_epochs": 3, "accumulate_grad_batches": 1 if calls else 2, "precision": "bf16-mixed"}
    trainer = lightning.Trainer(logger=False, callbacks=saving, **usual | options)
    trainer.fit(Net(), loader, loader, ckpt_path=resumed)


def transformers():
    import transformers

    class Net(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    batches = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 3}
    phases = {"eval_strategy": "epoch", "save_strategy": "epoch", "report_to": "none"}
    options = transformers.TrainingArguments("out", use_cpu=True, bf16=True, **batches, **phases)
    transformers.Trainer(Net(2, 1), options, train_dataset=DATA, eval_dataset=DATA).train()


def totals_during(train, **options):
    """Return the total that the hook gives at each call of an optimizer."""
    progress, totals = sys.modules["_tensorshare._tensorshare_totals"].progress, []
    register_optimizer_step_post_hook(lambda *_: totals.append(progress.total()))
    train(**options)
    return totals


if __name__ == "__main__":
    {"lightning": lightning, "transformers": transformers}[sys.argv[1]]()
