"""What the examples share: a small U-Net, a plain training loop, and saving a model."""

import subprocess
import sys

import torch
from torch import nn

torch.manual_seed(0)


class UNet(nn.Module):
    def __init__(self, classes, width=6):
        super().__init__()
        self.fine = nn.Sequential(nn.Conv3d(1, width, 3, padding=1), nn.ReLU())
        self.coarse = nn.Sequential(
            nn.Conv3d(width, 2 * width, 2, stride=2),
            nn.ReLU(),
            nn.Conv3d(2 * width, 2 * width, 3, padding=1),
            nn.ReLU(),
            nn.ConvTranspose3d(2 * width, width, 2, stride=2),
        )
        self.head = nn.Conv3d(2 * width, classes, 1)

    def forward(self, x):
        fine = self.fine(x)
        return self.head(torch.cat([fine, self.coarse(fine)], dim=1))


def fit(model, loader, loss_of, epochs=4):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            loss = loss_of(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.4f} ({loader.wait_share:.0%} waiting)")


def save(model, loader, folder):
    """Write the two files that a prediction on new data needs."""
    loader.setup.save(f"{folder}/setup.json")
    batch, any_count = next(iter(loader))["image"], {0: torch.export.Dim("windows", max=4096)}
    exported = torch.export.export(model.eval(), (batch,), dynamic_shapes=[any_count])
    torch.export.save(exported, f"{folder}/model.pt2")


def run_chunkify(arguments):
    subprocess.run([sys.executable, "-m", "chunkify", *arguments.split()], check=True)
