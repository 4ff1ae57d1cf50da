"""A judge that shares nothing with dsir: train a small transformer on a selection or a mixture, and measure
its bits per byte on held-out text. Every contender gets the same tokenizer, start and schedule.
"""

import io
import math

import fast_judge
import numpy as np
import torch
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from torch import nn
from torch.nn import functional

VOCABULARY = 2048
CONTEXT = 128
HEAD_WIDTH = 32
BATCH = 16
WIDTH = 64
LAYERS = 2
RATE = 6e-3  # a wider model's rate is lower in proportion
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Products of matrices are in bfloat16 where a processor has instructions for it, which halves the time.
BFLOAT16 = DEVICE == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
PRODUCT_TYPE = torch.bfloat16 if BFLOAT16 else torch.float32


def train_tokenizer(texts):
    """Byte-pair encoding that loses nothing, not even white space."""
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=texts,
        model_writer=model,
        model_type="bpe",
        vocab_size=VOCABULARY,
        byte_fallback=True,
        character_coverage=0.998,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return SentencePieceProcessor(model_proto=model.getvalue())


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.attention_in(x).unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        # With half of each key from the token before, every run learns to copy early, so seeds agree.
        own, earlier = key.chunk(2, -1)
        key = torch.cat([own, functional.pad(earlier, (0, 0, 1, -1))], -1)
        with torch.autocast(DEVICE, enabled=False):  # attention is faster in float32
            attended = functional.scaled_dot_product_attention(
                query.float(), key.float(), value.float(), is_causal=True
            )
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.tokens = nn.Parameter(0.05 * torch.randn(VOCABULARY, width))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))

    def states(self, windows):
        """The last layer's output at each position. Negative ids are padding."""
        with torch.autocast(DEVICE, torch.bfloat16, enabled=BFLOAT16):
            x = self.blocks(functional.embedding(windows[:, :-1].clamp(0), self.tokens) + self.positions)
        return x.flatten(0, 1).to(PRODUCT_TYPE)

    def forward(self, windows):
        """The summed loss in nats."""
        tokens = self.tokens.to(PRODUCT_TYPE)
        return sum(
            functional.cross_entropy((part @ tokens.T).float(), labels, ignore_index=-1, reduction="sum")
            for part, labels in in_pieces(self.states(windows), windows)
        )

    def backward(self, windows, scale):
        """Do as `(scale * self(windows)).backward()` does, with fewer passes over the logits."""
        states = self.states(windows)
        tokens = self.tokens.detach().to(PRODUCT_TYPE)
        of_states = []
        of_tokens = torch.zeros_like(self.tokens)
        for part, labels in in_pieces(states.detach(), windows):
            errors = (part @ tokens.T).softmax(-1)
            errors[torch.arange(len(labels)), labels] -= 1
            is_real = labels[:, None] >= 0
            of_states.append(errors @ tokens * is_real)
            of_tokens += errors.T @ (part * is_real)
        torch.autograd.backward([states, self.tokens], [scale * torch.cat(of_states), scale * of_tokens])


def in_pieces(states, windows):
    """Pairs of states and their next tokens. One window's logits at a time stay in a processor's cache."""
    pieces = 1 if windows.is_cuda else len(windows)
    return zip(states.chunk(pieces), windows[:, 1:].flatten().chunk(pieces), strict=True)


def windows_of(texts, tokenizer):
    ids = np.concatenate([[tokenizer.eos_id()], *tokenizer.encode(texts, add_eos=True, num_threads=1)])
    padded = np.pad(ids, (0, -(len(ids) - 1) % CONTEXT), constant_values=-1)
    return torch.from_numpy(padded).to(DEVICE).unfold(0, CONTEXT + 1, CONTEXT)


def untrained(width, layers):
    """A new model, in C++ where that can run, since it takes half the time."""
    model = Transformer(width, layers).to(DEVICE)
    if DEVICE == "cpu" and fast_judge.IS_AVAILABLE:
        return fast_judge.FastTransformer(model)
    return model


def trained(windows, seed, width=WIDTH, layers=LAYERS, warm_up=0.05):
    """One pass over the windows, in random order. The rate rises during the share `warm_up` of the steps."""
    torch.manual_seed(seed)
    model = untrained(width, layers)
    rate = RATE * WIDTH / width
    batches = torch.randperm(len(windows)).split(BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.98), weight_decay=0.05, fused=True)
    for step, batch in enumerate(batches):
        done = (step + 0.5) / len(batches)
        optimizer.param_groups[0]["lr"] = rate * min(done / warm_up, 1, (1 - done) / 0.6)
        model.backward(windows[batch], 1 / (BATCH * CONTEXT))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def loss(model, heldout, tokenizer):
    """Return the model's bits per byte on the `heldout` texts."""
    nats = sum(float(model(part)) for part in windows_of(heldout, tokenizer).split(BATCH))
    return nats / math.log(2) / sum(len(text.encode()) for text in heldout)


def trained_on(selection, tokenizer, seed, warm_up):
    shuffled = [selection[k] for k in np.random.default_rng(seed).permutation(len(selection))]
    return trained(windows_of(shuffled, tokenizer), seed, warm_up=warm_up)
