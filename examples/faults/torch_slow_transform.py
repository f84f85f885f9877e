"""cpu-bound: the loader's workers spend their time on a hue shift, and cannot keep up with the GPU."""

import random
import sys
import time

import torch
import torchvision
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import functional

FIXED = "--fixed" in sys.argv
BATCH, SIZE, CLASSES, WORKERS = 128, 224, 100, 6


def augment(image: torch.Tensor) -> torch.Tensor:
    top, left = random.randrange(32), random.randrange(32)
    image = functional.crop(image, top, left, SIZE, SIZE)
    if FIXED:
        image = image[torch.randperm(3)]
    else:
        image = functional.adjust_hue(image, random.uniform(-0.3, 0.3))  # guilty
    return functional.hflip(image) if random.random() < 0.5 else image


class Photos(Dataset):
    def __init__(self) -> None:
        self.images = torch.randint(256, (64, 3, SIZE + 32, SIZE + 32), dtype=torch.uint8)

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return augment(self.images[index % len(self.images)]), index % CLASSES


model = torchvision.models.resnet50(num_classes=CLASSES).to("cuda", memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def train(images: torch.Tensor, labels: torch.Tensor) -> None:
    images = images.to("cuda", non_blocking=True).contiguous(memory_format=torch.channels_last) / 255
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(images), labels.to("cuda", non_blocking=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# The model warms up before the loader starts, or workers would build a stock of batches meanwhile.
train(torch.randint(256, (BATCH, 3, SIZE, SIZE), dtype=torch.uint8), torch.randint(CLASSES, (BATCH,)))
batches = iter(DataLoader(Photos(), batch_size=BATCH, num_workers=WORKERS, pin_memory=True))
train(*next(batches))
torch.cuda.synchronize()
samples, start = 0, time.perf_counter()
for images, labels in batches:
    train(images, labels)
    samples += len(labels)
    if time.perf_counter() - start > 5:
        break
torch.cuda.synchronize()
print(f"{samples / (time.perf_counter() - start):.1f} samples/s")
