"""cpu-bound: the DataLoader has no workers, so the training process decodes every JPEG itself."""

import io
import sys
import time

import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

FIXED = "--fixed" in sys.argv
BATCH, SIZE, CLASSES = 128, 224, 100


def synthetic_jpeg() -> bytes:
    colours = torch.randint(256, (16, 16, 3), dtype=torch.uint8).numpy()
    file = io.BytesIO()
    Image.fromarray(colours).resize((256, 256)).save(file, "JPEG")
    return file.getvalue()


class Photos(Dataset):
    def __init__(self) -> None:
        self.files = [synthetic_jpeg() for _ in range(32)]
        self.transform = transforms.Compose([transforms.RandomResizedCrop(SIZE), transforms.PILToTensor()])

    def __len__(self) -> int:
        return 1_000_000

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(io.BytesIO(self.files[index % len(self.files)])).convert("RGB")  # guilty
        return self.transform(image), index % CLASSES  # guilty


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
loader = DataLoader(Photos(), batch_size=BATCH, num_workers=10 if FIXED else 0, pin_memory=True)  # guilty
batches = iter(loader)
train(*next(batches))
torch.cuda.synchronize()
samples, start = 0, time.perf_counter()
for images, labels in batches:  # guilty
    train(images, labels)
    samples += len(labels)
    if time.perf_counter() - start > 5:
        break
torch.cuda.synchronize()
print(f"{samples / (time.perf_counter() - start):.1f} samples/s")
