"""The model and the data of the conformance scripts. Its layers' names are out of alphabetical order on purpose."""

import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.z = torch.nn.Linear(4, 4)
        self.norm = torch.nn.BatchNorm1d(4)
        self.a = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.a(self.norm(self.z(x)).relu())


def data(site, rank=0):
    generator = torch.Generator().manual_seed(10 * int(site[-1]) + rank)
    return torch.randn(16, 4, generator=generator), torch.randn(16, 4, generator=generator)
