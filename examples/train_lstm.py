"""Trains an LSTM to continue a series, saving after each epoch and resuming if it can.

Usage: python train_lstm.py [--device auto] [--epochs 10] [--checkpoint lstm.pt]
"""

import argparse
import math
import os

import tensorsmith as ts
from tensorsmith import nn

WINDOW = 5
BATCH = 16
HIDDEN = 32


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(1, HIDDEN, batch_first=True)
        self.head = nn.Linear(HIDDEN, 1)

    def forward(self, windows: ts.Tensor) -> ts.Tensor:
        h0 = ts.zeros(1, len(windows), HIDDEN, device=windows.device)
        c0 = ts.zeros(1, len(windows), HIDDEN, device=windows.device)
        steps, _ = self.lstm(windows, (h0, c0))
        return self.head(steps[:, -1])


def make_batches(device: str) -> list[tuple[ts.Tensor, ts.Tensor]]:
    series = ts.tensor([math.sin(i / 5) for i in range(100)], device=device)
    windows = ts.stack([series[i : i + WINDOW] for i in range(len(series) - WINDOW)]).unsqueeze(-1)
    targets = series[WINDOW:].unsqueeze(-1)
    return list(zip(windows.split(BATCH), targets.split(BATCH), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoint", default="lstm.pt")
    arguments = parser.parse_args()

    ts.manual_seed(0)
    model = Forecaster().to(arguments.device)
    optimizer = ts.optim.Adam(model.parameters(), lr=0.01)
    loss_of = nn.MSELoss()
    done = 0
    if os.path.exists(arguments.checkpoint):
        saved = ts.load(arguments.checkpoint, map_location=arguments.device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epoch"]
        print(f"resuming after epoch {done}")

    batches = make_batches(arguments.device)
    for epoch in range(done + 1, arguments.epochs + 1):
        total = 0.0
        for windows, targets in batches:
            optimizer.zero_grad()
            loss = loss_of(model(windows), targets)
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(batches):.6e}")
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        ts.save(state, arguments.checkpoint)


if __name__ == "__main__":
    main()
