"""Healthy: ResNet-50 training in mixed precision, fed from pinned memory."""

import time

import torch
import torchvision

model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
images = torch.randint(256, (256, 224, 224, 3), dtype=torch.uint8).pin_memory()
labels = torch.randint(1000, (256,), device="cuda")


def step() -> None:
    batch = images.cuda(non_blocking=True).permute(0, 3, 1, 2) / 255
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(batch), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loss.item()


if __name__ == "__main__":
    step()
    end = time.time() + 6
    while time.time() < end:
        step()
