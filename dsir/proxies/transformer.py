"""The device, and under torchrun the processes, that transformer proxies run on.

The first process does all that `dsir mix` does. The others touch no file: they repeat each of its calls to a
proxy, on their own copy and their own part of the batch.

The paper's proxy: a small GPT in PyTorch. Under torchrun, each process takes a part of every batch.
"""

import os
from datetime import timedelta
from importlib import import_module
from itertools import count
from typing import Any, Self
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from dsir.errors import DsirError
from dsir.features.subwords import Tokens
from dsir.proxies.training import Proxy, Shape, State
from dsir.proxies.windows import PADDING, predicted
from dsir.simd.jit import Floats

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


_PATIENCE = timedelta(days=7)  # the others wait while the first counts the pool


class Team:
    def __init__(self, device: str | None) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise DsirError(
                "--device cuda: PyTorch finds no GPU. Install its CUDA build, or use --device cpu."
            )
        self._launched = distributed.is_available() and distributed.is_torchelastic_launched()
        self.leads = not self._launched or os.environ["RANK"] == "0"
        self.device = torch.device("cpu")
        if device != "cpu" and torch.cuda.is_available():
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if self._launched else 0)
        self._numbers = count()
        self._alive: WeakSet[_Shared] = WeakSet()

    def __enter__(self) -> Self:
        if self._launched:
            on_gpu = self.device.type == "cuda"
            if on_gpu:
                torch.cuda.set_device(self.device)
            # Optimizers import this. Once the group exists, it would keep it as a default argument, and the
            # group's threads would then outlive `destroy_process_group` and may abort Python's exit.
            import_module("torch.distributed.nn")
            distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_PATIENCE)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # After any other error the processes may be out of step, and torchrun ends them.
        if self._launched and (error is None or isinstance(error, DsirError)):
            if self.leads:
                _broadcast(None)
            distributed.destroy_process_group()
        if isinstance(error, torch.OutOfMemoryError):
            raise DsirError("The GPU ran out of memory. Choose a smaller --size, or free the GPU.") from error

    def proxy(self, shape: Shape, vocabulary: int, seed: int) -> Proxy:
        if not self._launched:
            return Transformer(shape, vocabulary, seed, self.device)
        number = next(self._numbers)
        _broadcast((number, "new", ([proxy.number for proxy in self._alive], shape, vocabulary, seed)))
        shared = _Shared(number, Transformer(shape, vocabulary, seed, self.device))
        self._alive.add(shared)
        return shared

    def follow(self) -> None:
        proxies: dict[int, Transformer] = {}
        while order := _broadcast(None):
            number, method, arguments = order
            if method == "new":
                alive, shape, vocabulary, seed = arguments
                proxies = {kept: proxies[kept] for kept in alive}
                proxies[number] = Transformer(shape, vocabulary, seed, self.device)
            else:
                getattr(proxies[number], method)(*arguments)


class _Shared:
    def __init__(self, number: int, own: Transformer) -> None:
        self.number, self._own = number, own

    def losses(self, windows: Tokens) -> Floats:
        _broadcast((self.number, "losses", (windows,)))
        return self._own.losses(windows)

    def step(self, windows: Tokens, weights: Floats, progress: float) -> None:
        _broadcast((self.number, "step", (windows, weights, progress)))
        self._own.step(windows, weights, progress)

    def state(self) -> State:
        return self._own.state()

    def restore(self, state: State) -> None:
        _broadcast((self.number, "restore", (state,)))
        self._own.restore(state)


def _broadcast(order: Any) -> Any:
    """The first process's order."""
    box = [order]
    distributed.broadcast_object_list(box, src=0, device=torch.device("cpu"))
    return box[0]
