"""The peers in PyTorch, which run eagerly."""

import torch
from _worker import BATCH, arrays, clocked
from torch import nn
from torch.nn.functional import cross_entropy

torch.set_flush_denormal(True)  # As XLA does.
torch.manual_seed(0)


def _training(step, x, y, num_steps):
    def run():
        for rows in torch.randint(len(x), (num_steps, BATCH)):
            step(x[rows], y[rows].long())

    return clocked(run, num_steps)


def ivon_opt(folder, num_steps):
    import ivon

    x, y = map(torch.from_numpy, arrays(folder, "fashion"))
    net = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = ivon.IVON(net.parameters(), lr=0.05, ess=len(x), weight_decay=392 / len(x))

    def step(x, y):
        with optimizer.sampled_params(train=True):
            optimizer.zero_grad()
            cross_entropy(net(x), y).backward()
        optimizer.step()

    return _training(step, x, y, num_steps)


def lenet_sgd(folder, num_steps):
    """Channels come last, which is the faster layout on a CPU."""
    x, y = map(torch.from_numpy, arrays(folder, "images"))
    net = nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    ).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def step(x, y):
        optimizer.zero_grad()
        cross_entropy(net(x.permute(0, 3, 1, 2)), y).backward()
        optimizer.step()

    return _training(step, x, y, num_steps)
