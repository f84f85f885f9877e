"""cpu-bound: product ids are mapped to embedding rows one by one, in a Python loop."""

import sys
import time

import numpy as np
import torch
from torch import nn

FIXED = "--fixed" in sys.argv
BATCH, HISTORY, WIDTH, PRODUCTS = 16384, 8, 4096, 20_000

product_ids = torch.randperm(10 * PRODUCTS)[:PRODUCTS]
row_of = {product: row for row, product in enumerate(product_ids.tolist())}
row_table = torch.zeros(10 * PRODUCTS, dtype=torch.long)
row_table[product_ids] = torch.arange(PRODUCTS)
row_table = row_table.to("cuda")
purchases = product_ids[torch.randint(PRODUCTS, (BATCH, HISTORY))]

with torch.device("cuda"):
    model = nn.Sequential(
        nn.Embedding(PRODUCTS, WIDTH // HISTORY),
        nn.Flatten(),
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(7)),
        nn.Linear(WIDTH, 64),
    ).bfloat16()
    labels = torch.randint(64, (BATCH,))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def encode(histories: torch.Tensor) -> torch.Tensor:
    if FIXED:
        return row_table[histories.to("cuda")]
    rows = np.zeros(histories.shape, dtype=np.int64)
    for user, history in enumerate(histories.numpy()):  # guilty
        for position, product in enumerate(history):  # guilty
            rows[user, position] = row_of[product]  # guilty
    return torch.from_numpy(rows).to("cuda")


def step() -> None:
    rows = encode(purchases)
    loss = nn.functional.cross_entropy(model(rows), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


step()
step()
torch.cuda.synchronize()
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    step()
    steps += 1
torch.cuda.synchronize()
print(f"{steps * BATCH / (time.perf_counter() - start):.1f} samples/s")
