"""The paper's proxy: a small GPT in PyTorch. Under torchrun, each process takes a part of every batch."""

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from dsir.compiled.jit import Floats
from dsir.mixture.bpe import Tokens
from dsir.mixture.proxy import Shape, State
from dsir.mixture.windows import PADDING, predicted

_HEAD = 32  # its width; twice that from a model width of 512
# Logits take most of the memory, so a batch is gone through in pieces of about this many.
_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 28}
_MOST_TOKENS = 1 << 14
_WARM_UP, _COOL_DOWN = 0.05, 0.6  # parts of the run


class Gpt(nn.Module):
    def __init__(self, shape: Shape, vocabulary: int, seed: int) -> None:
        super().__init__()
        random, width = torch.Generator().manual_seed(seed), shape.width

        def drawn(scale: float, *size: int) -> nn.Parameter:
            return nn.Parameter(scale * torch.randn(size, generator=random))

        def layers(scale: float, outputs: int, inputs: int) -> nn.ParameterList:
            return nn.ParameterList(drawn(scale / inputs**0.5, outputs, inputs) for _ in range(shape.layers))

        self._head = _HEAD * (1 + (width >= 512))
        self.tokens, self.places = (
            drawn(0.4 / width**0.5, vocabulary, width),
            drawn(0.02, shape.context, width),
        )
        self.ask, self.widen = layers(0.6, 3 * width, width), layers(0.6, 4 * width, width)
        residual = 0.4 / shape.layers**0.5
        self.answer, self.narrow = layers(residual, width, width), layers(residual, width, 4 * width)

    def forward(self, windows: Tensor) -> Tensor:
        def normed(x: Tensor) -> Tensor:
            return functional.layer_norm(x, x.shape[-1:])

        x = functional.embedding(windows[:, :-1].clamp(min=0), self.tokens) + self.places
        for ask, answer, widen, narrow in zip(self.ask, self.answer, self.widen, self.narrow, strict=True):
            heads = functional.linear(normed(x), ask).view(*x.shape[:2], -1, self._head).transpose(1, 2)
            queries, keys, values = heads.chunk(3, dim=1)
            # Half of each key is the previous token's. Small models then learn to copy early, so seeds agree.
            half = self._head // 2
            keys = torch.cat([keys[..., :half], functional.pad(keys[:, :, :-1, half:], (0, 0, 1, 0))], dim=-1)
            read = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
            x = x + functional.linear(read.transpose(1, 2).reshape(x.shape), answer)
            x = x + functional.linear(functional.relu(functional.linear(normed(x), widen)), narrow)
        logits, wanted = functional.linear(normed(x), self.tokens).flatten(0, 1).float(), windows[:, 1:]
        losses = functional.cross_entropy(logits, wanted.flatten(), ignore_index=PADDING, reduction="none")
        return losses.view(wanted.shape)


class Transformer:
    def __init__(self, shape: Shape, vocabulary: int, seed: int, device: torch.device) -> None:
        self._model, self._device = Gpt(shape, vocabulary, seed).to(device), device
        self._rate = shape.learning_rate
        self._parameters = list(self._model.parameters())
        self._optimizer = torch.optim.AdamW(
            self._parameters, betas=(0.9, 0.98), weight_decay=0.05, fused=True
        )
        self._at_once = max(min(_LOGITS[device.type] // vocabulary, _MOST_TOKENS) // shape.context, 1)
        self._bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self._shared = distributed.is_available() and distributed.is_initialized()

    @torch.no_grad()
    def losses(self, windows: Tokens) -> Floats:
        losses = torch.zeros((len(windows), windows.shape[1] - 1), device=self._device)
        for rows in self._pieces(len(windows)):
            losses[rows] = self._forward(windows[rows])
        if self._shared:
            distributed.all_reduce(losses)
        return losses.cpu().numpy().astype(np.float64)

    def step(self, windows: Tokens, weights: Floats, progress: float) -> None:
        if not (total := (weights * predicted(windows)).sum()):
            return
        shares = torch.from_numpy(weights / total).float().to(self._device)
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        for rows in self._pieces(len(windows)):
            torch.autograd.backward((self._forward(windows[rows]).sum(dim=1) * shares[rows]).sum())
        if self._shared:
            for parameter in self._parameters:
                distributed.all_reduce(parameter.grad)
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimizer.param_groups[0]["lr"] = self._rate * min(
            progress / _WARM_UP, 1, (1 - progress) / _COOL_DOWN
        )
        self._optimizer.step()

    def state(self) -> State:
        tensors = {}
        for k, parameter in enumerate(self._parameters):
            tensors[f"{k}"] = parameter.detach()
            tensors |= {f"{k}.{name}": value for name, value in self._optimizer.state[parameter].items()}
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    @torch.no_grad()
    def restore(self, state: State) -> None:
        for k, parameter in enumerate(self._parameters):
            parameter.copy_(torch.tensor(state[f"{k}"]))
            self._optimizer.state[parameter] = {
                name.removeprefix(f"{k}."): torch.tensor(array, device=self._device)
                for name, array in state.items()
                if name.startswith(f"{k}.")
            }

    def _pieces(self, rows: int) -> list[slice]:
        """This process's part of a batch."""
        rank, ranks = (distributed.get_rank(), distributed.get_world_size()) if self._shared else (0, 1)
        start, stop = rows * rank // ranks, rows * (rank + 1) // ranks
        return [slice(at, min(at + self._at_once, stop)) for at in range(start, stop, self._at_once)]

    def _forward(self, windows: Tokens) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
            losses: Tensor = self._model(torch.from_numpy(windows).to(self._device).long())
        return losses
