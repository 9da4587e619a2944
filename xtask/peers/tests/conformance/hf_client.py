import nvflare.client.hf as flare
import torch
import transformers
from nvflare.client.tracking import SummaryWriter
from tiny_gpt import TinyGpt

flare.init()
generator = torch.Generator().manual_seed(int(flare.get_site_name()[-1]))
texts = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8, 8), generator=generator)]
arguments = transformers.TrainingArguments(
    "out", num_train_epochs=1, per_device_train_batch_size=4, learning_rate=0.01, report_to=[], use_cpu=True
)
trainer = transformers.Trainer(TinyGpt(), arguments, train_dataset=texts, eval_dataset=texts)
flare.patch(trainer)
step = 0
while flare.is_running():
    SummaryWriter().add_scalar("loss", trainer.evaluate()["eval_loss"], step)
    trainer.train()
    step += 1
