"""gpu-idle: the model is never moved to the GPU."""

import time

import torch

print("CUDA is available:", torch.cuda.is_available())
model = torch.nn.Linear(2048, 2048)
end = time.time() + 2
while time.time() < end:
    model(torch.randn(256, 2048))
