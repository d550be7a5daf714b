"""A LightningModule under the Trainer, or the same loop under Fabric."""

import lightning
import torch
from common import SAVED, STEPS, parse, write_log
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

flags = parse("fabric", "test_alone", strategy="ddp", precision="32-true", data_ranks=2)
log = {}
settings = {"accelerator": "cpu", "devices": flags.data_ranks}
settings |= {"strategy": flags.strategy, "precision": flags.precision}
file = flags.folder / "halfway.ckpt"


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 32))
        self.head = nn.Linear(32, 4)

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.head(self.body(x)), labels)

    def training_step(self, batch, number):
        x, labels = batch
        loss = nn.functional.cross_entropy(self.head(self.body(x)), labels)
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch, number):
        self.log("checked", self(*batch), sync_dist=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            figures = self.trainer.callback_metrics.items()
            log.update({f"{k} {self.global_step}": v.item() for k, v in figures})

    def on_train_epoch_end(self):
        if self.global_step == SAVED:
            self.trainer.save_checkpoint(file)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


def train_with_fabric(model, loader):
    fabric = lightning.Fabric(**settings)
    fabric.launch()
    model, optimizer = fabric.setup(model, model.configure_optimizers()[0][0])
    loader, state = fabric.setup_dataloaders(loader), {"step": 0}
    state |= {"model": model, "optimizer": optimizer}
    if flags.resume:
        fabric.load(file, state)
    while state["step"] < STEPS:
        for number, batch in enumerate(loader):
            with fabric.no_backward_sync(model, enabled=number == 0):
                fabric.backward(loss := model(*batch))
        fabric.clip_gradients(model, optimizer, max_norm=0.5)
        optimizer.step()
        optimizer.zero_grad()
        state["step"] += 1
        log[f"loss {state['step']}"] = fabric.all_reduce(loss.detach()).item()
        if state["step"] == SAVED:
            fabric.save(file, state)


lightning.seed_everything(0)
data = TensorDataset(torch.randn(16, 16), torch.randint(4, (16,)))
# An epoch is one step of two micro-batches, so the order of the rows does not count.
model, loader = Classifier(), DataLoader(data, 8 // flags.data_ranks)
if flags.fabric:
    train_with_fabric(model, loader)
else:
    trainer = lightning.Trainer(
        **settings,
        default_root_dir=flags.folder,
        max_epochs=STEPS,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader, loader, ckpt_path=file if flags.resume else None)
    log["validated"] = trainer.validate(model, loader, "best")[0]["checked"]
    if flags.test_alone:
        torch.distributed.destroy_process_group()
    if flags.test_alone and trainer.is_global_zero:
        alone = lightning.Trainer(devices=1, logger=False, enable_progress_bar=False)
        saved = Classifier.load_from_checkpoint(file)
        log["alone"] = alone.validate(saved, loader)[0]["checked"]
        log["ranks"] = alone.world_size
write_log(flags.folder, log)
