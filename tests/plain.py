"""A plain PyTorch loop, and tiny models from transformers. Nothing here imports Avalanche."""

import torch
import torch.nn.functional as F
from torch import nn


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def two_tasks(dtype=torch.float32, batches=4, size=16):
    """Each uses its own half of the inputs."""
    generator, tasks = torch.Generator().manual_seed(1), []
    for half in (slice(0, 3), slice(3, 6)):
        x = torch.zeros(batches * size, 6, dtype=dtype)
        x[:, half] = torch.randn(len(x), 3, generator=generator).to(dtype)
        tasks.append(list(zip(x.split(size), x[:, half].argmax(dim=1).split(size), strict=True)))
    return tasks


def train(model, optimizer, loader, epochs=3):
    model.train()
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def tiny_gpt2(**changes):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 20, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes | quiet | {"initializer_range": 0.3} | changes))


def sentences(low, high, count=16):
    tokens = torch.randint(low, high, (count, 8), generator=torch.Generator().manual_seed(low))
    return [{"input_ids": row, "labels": row} for row in tokens]


def in_batches(samples, size=4):
    return list(torch.utils.data.DataLoader(samples, size))


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 20, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, initializer_range=0.3, **sizes))


def word_tokenizer(**options):
    """The words are the numbers up to 19, and each is its own token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(number): number for number in range(20)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0", **options)
