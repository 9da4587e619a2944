"""Fine-tunes an ImageNet ResNet-18 on handwritten digits, of which each site has a third.

The images are "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, as scikit-learn ships them.
"""

import fedferry.client as flare
import timm
import torch
from fedferry.client.tracking import SummaryWriter
from sklearn.datasets import load_digits
from torch.nn import functional

flare.init()
site, writer = int(flare.get_site_name().rsplit("-", 1)[1]), SummaryWriter()
torch.manual_seed(site)
torch.set_num_threads(1)  # the three sites may share one machine

digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1
images, labels = (
    functional.interpolate(images, size=32, mode="bilinear").expand(-1, 3, -1, -1),
    torch.tensor(digits.target),
)
numbers = torch.arange(len(labels))
held_out, ours = numbers[numbers % 5 == 0], numbers[numbers % 5 != 0][site - 1 :: 3]

# The first ten of its 1,000 outputs stand for the digits, so the published file needs no change.
net = timm.create_model("resnet18")

while flare.is_running() and (model := flare.receive()):
    net.load_state_dict(model.params)
    with torch.no_grad():
        guesses = net.eval()(images[held_out])[:, :10].argmax(1)
    accuracy = (guesses == labels[held_out]).float().mean()

    optimizer = torch.optim.AdamW(net.train().parameters(), lr=1e-3)
    batches = ours[torch.randperm(len(ours))].split(32)
    for step, batch in enumerate(batches, start=len(batches) * (model.current_round or 0)):
        loss = functional.cross_entropy(net(images[batch])[:, :10], labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        writer.add_scalar("loss", loss, global_step=step)

    meta = {"NUM_STEPS_CURRENT_ROUND": len(batches)}
    flare.send(flare.FLModel(params=net.state_dict(), metrics={"accuracy": accuracy}, meta=meta))
