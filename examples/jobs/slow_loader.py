"""cpu-bound: each sample is prepared in pure Python. The argument is the number of workers."""

import sys
import time

import torch


class Samples:
    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((1024,), float(sum(number * number % 7 for number in range(30_000))))


model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 10)).cuda()
workers = int(sys.argv[1]) if sys.argv[1:] else 0
end = time.time() + 4
for batch in torch.utils.data.DataLoader(Samples(), batch_size=32, num_workers=workers):
    model(batch.cuda()).sum().backward()
    if time.time() > end:
        break
