import nvflare.client.lightning as flare
import pytorch_lightning as pl
import torch
from net import Net, data
from nvflare.client.tracking import SummaryWriter


class Module(Net, pl.LightningModule):
    def training_step(self, batch, _):
        loss = (self(batch[0]) - batch[1]).square().mean()
        SummaryWriter().add_scalar("loss", loss.item(), self.global_step)
        return loss

    def validation_step(self, batch, _):
        self.log("accuracy", -(self(batch[0]) - batch[1]).square().mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


module = Module()
trainer = pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
flare.patch(trainer)
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data(flare.get_site_name())), 8)
while flare.is_running():
    trainer.validate(module, loader)
    trainer.fit(module, loader)
