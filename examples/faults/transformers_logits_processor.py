"""cpu-bound: a logits processor checks every sequence against every banned pair of tokens in Python."""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LogitsProcessor, LogitsProcessorList

FIXED = "--fixed" in sys.argv
BATCH, NEW_TOKENS, VOCABULARY, WIDTH = 1024, 12, 16000, 8192


class BannedPairs(LogitsProcessor):
    def __init__(self, pairs: torch.Tensor) -> None:
        self.pairs = pairs.tolist()
        self.firsts, self.seconds = pairs.to("cuda").unbind(dim=1)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if FIXED:
            penalties = torch.where(input_ids[:, -1:] == self.firsts, -torch.inf, 0.0)
            return scores.index_add(1, self.seconds, penalties)
        rows, banned = [], []
        for row, last in enumerate(input_ids[:, -1].tolist()):
            for first, second in self.pairs:  # guilty
                if first == last:  # guilty
                    rows.append(row)
                    banned.append(second)
        scores[rows, banned] = -torch.inf
        return scores


config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=WIDTH,
    intermediate_size=4 * WIDTH,
    num_hidden_layers=4,
    num_attention_heads=16,
    num_key_value_heads=16,
    head_dim=128,
    eos_token_id=None,
    pad_token_id=0,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="eager").eval()
prompts = torch.randint(1, VOCABULARY, (BATCH, 2), device="cuda")
processors = LogitsProcessorList([BannedPairs(torch.randint(VOCABULARY, (1000, 2)))])


def step() -> torch.Tensor:
    return model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        logits_processor=processors,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
    )


step()
torch.cuda.synchronize()
steps, start = 0, time.perf_counter()
while time.perf_counter() - start < 5:
    step()
    steps += 1
torch.cuda.synchronize()
print(f"{steps * BATCH * NEW_TOKENS / (time.perf_counter() - start):.1f} tokens/s")
