"""Small models, and batches for them. Each is built from a seed, so that every rank can make its own reference."""

import random

import torch
from torch import nn
from torch.nn import functional as F

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOSTILE = "x\"'''\\\n); raise SystemExit(7) # [*]{0}é"


def language(family="Llama", **changes):
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 120}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 64}
    config = getattr(transformers, f"{family}Config")(**{**sizes, **heads, "initializer_range": 0.1, **changes})
    return transformers.AutoModelForCausalLM.from_config(config)


def gpt2():
    import transformers

    still = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=121, n_positions=64, **still)
    return transformers.GPT2LMHeadModel(config)


def smollm2():
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


def tokens(batch=4, length=12):
    """Each sequence has the token 2, which some of the models pad with."""
    return torch.randint(3, 120, (batch, length)).index_fill(1, torch.tensor(1), 2)


def padded(batch, length, seed, vocabulary=120, pad=2):
    """As a collator gives it: rows of any length, padded on either side, with masked prompts and pad tokens in the text."""
    dice = random.Random(seed)
    ids = torch.randint(3, vocabulary, (batch, length), generator=torch.Generator().manual_seed(seed))
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
    for row in range(batch):
        size = dice.randint(4, length) if row else length
        start = dice.choice([0, length - size])
        text = slice(start, start + size)
        mask[row, text] = 1
        ids[row, start + dice.randrange(1, size - 1)] = pad
        # Some rows are all prompt.
        prompt = dice.choice([1, dice.randrange(1, size), size]) if row else 1
        labels[row, start + prompt : text.stop] = ids[row, start + prompt : text.stop]
    return {"input_ids": ids.masked_fill(mask == 0, pad), "attention_mask": mask, "labels": labels}


class Scored(nn.Module):
    """A model that returns its loss."""

    def __init__(self, model, score=lambda y: (y.float() - 1).square().mean()):
        super().__init__()
        self.model, self.score = model, score

    def forward(self, x, *targets):
        return self.score(self.model(x), *targets)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.down = nn.LayerNorm(24), nn.Linear(96, 24)
        self.up, self.gate = nn.Linear(24, 96), nn.Linear(24, 96, bias=False)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.gelu(self.up(h)) * self.gate(h).sigmoid())


class Net(nn.Module):
    """No transformer: a convolution, gated blocks, and a head."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.GroupNorm(2, 6), nn.ReLU())
        self.shift = nn.Parameter(torch.randn(1, 24))
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(24, 6)

    def forward(self, images):
        x = F.max_pool2d(self.stem(images), 4).flatten(1) + self.shift.tanh()
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def images(batch=4):
    return torch.randn(batch, 3, 8, 8)


def mlp():
    return nn.Sequential(nn.Linear(24, 96), nn.ReLU(), nn.Linear(96, 48), nn.Tanh(), nn.Linear(48, 6))


def in_place():
    return nn.Sequential(
        nn.Linear(24, 96), nn.ReLU(inplace=True), nn.Linear(96, 48), nn.ReLU(inplace=True), nn.Linear(48, 6)
    )


def sequences():
    return torch.randn(4, 5, 24)


def rows(batch=4):
    return torch.randn(batch, 24)


class Awkward(nn.Module):
    """It looks at a width, spells out a number of heads, and shares one weight between two layers."""

    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(24, 96), nn.Linear(96, 24)
        self.heads, self.mix = nn.Linear(24, 96), nn.Linear(96, 24)
        self.twins = nn.ModuleList(nn.Linear(24, 24) for _ in range(2))
        self.twins[1].weight = self.twins[0].weight

    def forward(self, x):
        h = self.wide(x).relu()
        x = self.narrow(h) * 96 / h.shape[-1]
        x = self.mix(self.heads(x).view(-1, 4, 24).softmax(-1).view(-1, 96))
        return self.twins[1](self.twins[0](x).tanh())


class Hostile(nn.Module):
    """Its names would run as code, or match each other, if they were pasted into source or patterns."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({HOSTILE: nn.Linear(24, 96), "*": nn.Linear(96, 24), "other": nn.Linear(24, 6)})

    def forward(self, x):
        return self.parts["other"](self.parts["*"](self.parts[HOSTILE](x).relu()))
