"""Logistic regression with DP-SGD. Each step is charged to the site's ledger before it is taken."""

import fedferry.client as flare
import fedferry.opacus
import numpy as np
import torch
from opacus import PrivacyEngine

flare.init()
config = flare.job_config()

rows = torch.from_numpy(np.loadtxt(flare.dataset("patients"), delimiter=",", skiprows=1, dtype="float32"))
patients = torch.utils.data.TensorDataset(rows[:, :-1], rows[:, -1:])

net = torch.nn.Linear(8, 1)
private_net, optimizer, loader = PrivacyEngine().make_private(
    module=net,
    optimizer=torch.optim.SGD(net.parameters(), lr=config["lr"]),
    data_loader=torch.utils.data.DataLoader(patients, batch_size=config["batch_size"]),
    noise_multiplier=config["noise_multiplier"],
    max_grad_norm=config["max_grad_norm"],
)
# From here on, a step that would pass the site's budget raises fedferry.BudgetSpent. There is no need to catch that.
fedferry.opacus.attach(optimizer, loader, "patients")

while model := flare.receive():
    net.load_state_dict({"weight": model.params["weight"].reshape(1, 8), "bias": model.params["bias"]})

    if flare.is_evaluate():
        with torch.no_grad():
            accuracy = ((net(rows[:, :-1]) > 0) == rows[:, -1:]).float().mean()
        flare.send(flare.FLModel(metrics={"accuracy": accuracy}), weight=len(rows))
        continue

    for inputs, outcomes in loader:
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(private_net(inputs), outcomes).backward()
        optimizer.step()
    flare.send(flare.FLModel(params={"weight": net.weight.reshape(8), "bias": net.bias}), weight=len(rows))
