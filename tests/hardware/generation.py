"""A small transformer that is given one token at a time, in eager PyTorch."""

import time

import torch

model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(768, 12, batch_first=True), 12).cuda().half()
token = torch.randn(1, 1, 768, device="cuda").half()
model(token)
end = time.time() + 5
while time.time() < end:
    with torch.no_grad():
        model(token).argmax().item()
