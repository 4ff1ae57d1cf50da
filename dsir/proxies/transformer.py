"""The DoReMi paper's proxy, a small GPT in PyTorch, and the processes that train it under torchrun.

The first process, the leader, does all that the command does. The others touch no file: they repeat each of
its calls to a proxy, on their own copy of the model and their own part of the batch.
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
from dsir.proxies.training import Proxy, ProxySpec, ProxyState
from dsir.proxies.windows import PADDING, predicted_tokens
from dsir.simd.jit import Floats

# Logits take most of the memory, so a batch is split into micro-batches of about this many.
_MICRO_BATCH_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 28}
_MAX_MICRO_BATCH_TOKENS = 1 << 14
# The parts of the run over which the learning rate rises, and falls.
_WARM_UP = 0.05
_COOL_DOWN = 0.6
_TIMEOUT = timedelta(days=7)  # the other processes wait while the leader counts the pool


class Gpt(nn.Module):
    """A pre-norm decoder without biases, whose output layer is its token embedding."""

    def __init__(self, spec: ProxySpec, vocabulary_size: int, seed: int) -> None:
        super().__init__()
        random = torch.Generator().manual_seed(seed)
        width = spec.width

        def normal(scale: float, *size: int) -> nn.Parameter:
            return nn.Parameter(scale * torch.randn(size, generator=random))

        def per_layer(scale: float, outputs: int, inputs: int) -> nn.ParameterList:
            return nn.ParameterList(normal(scale / inputs**0.5, outputs, inputs) for _ in range(spec.layers))

        self._head_width = 64 if width >= 512 else 32
        self.tokens = normal(0.4 / width**0.5, vocabulary_size, width)
        self.positions = normal(0.02, spec.context, width)
        self.attention_in = per_layer(0.6, 3 * width, width)
        self.mlp_in = per_layer(0.6, 4 * width, width)
        residual_scale = 0.4 / spec.layers**0.5
        self.attention_out = per_layer(residual_scale, width, width)
        self.mlp_out = per_layer(residual_scale, width, 4 * width)

    def forward(self, windows: Tensor) -> Tensor:
        """Return the loss of each token but a window's first."""

        def normed_linear(x: Tensor, weight: Tensor) -> Tensor:
            return functional.linear(functional.layer_norm(x, x.shape[-1:]), weight)

        x = functional.embedding(windows[:, :-1].clamp(min=0), self.tokens) + self.positions
        layers = zip(self.attention_in, self.attention_out, self.mlp_in, self.mlp_out, strict=True)
        for attention_in, attention_out, mlp_in, mlp_out in layers:
            heads = normed_linear(x, attention_in).view(*x.shape[:2], -1, self._head_width).transpose(1, 2)
            queries, keys, values = heads.chunk(3, dim=1)
            # Half of each key is the previous token's. Small models then learn to copy early, so seeds agree.
            half = self._head_width // 2
            keys = torch.cat([keys[..., :half], functional.pad(keys[:, :, :-1, half:], (0, 0, 1, 0))], dim=-1)
            attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
            x = x + functional.linear(attended.transpose(1, 2).reshape(x.shape), attention_out)
            x = x + functional.linear(functional.relu(normed_linear(x, mlp_in)), mlp_out)
        logits = normed_linear(x, self.tokens).flatten(0, 1).float()
        labels = windows[:, 1:]
        losses = functional.cross_entropy(logits, labels.flatten(), ignore_index=PADDING, reduction="none")
        return losses.view(labels.shape)


class TransformerProxy:
    """A `Proxy` that trains a `Gpt`. Under torchrun, every process must make the same calls."""

    def __init__(self, spec: ProxySpec, vocabulary_size: int, seed: int, device: torch.device) -> None:
        self._model = Gpt(spec, vocabulary_size, seed).to(device)
        self._device = device
        self._learning_rate = spec.learning_rate
        self._parameters = list(self._model.parameters())
        self._adam = torch.optim.AdamW(self._parameters, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
        tokens = min(_MICRO_BATCH_LOGITS[device.type] // vocabulary_size, _MAX_MICRO_BATCH_TOKENS)
        self._micro_batch = max(tokens // spec.context, 1)
        self._bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self._distributed = distributed.is_available() and distributed.is_initialized()

    @torch.no_grad()
    def losses(self, windows: Tokens) -> Floats:
        losses = torch.zeros((len(windows), windows.shape[1] - 1), device=self._device)
        for rows in self._micro_batches(len(windows)):
            losses[rows] = self._forward(windows[rows])
        if self._distributed:
            distributed.all_reduce(losses)
        return losses.cpu().numpy().astype(np.float64)

    def step(self, windows: Tokens, weights: Floats, progress: float) -> None:
        total = (weights * predicted_tokens(windows)).sum()
        if not total:
            return
        shares = torch.from_numpy(weights / total).float().to(self._device)
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        for rows in self._micro_batches(len(windows)):
            torch.autograd.backward((self._forward(windows[rows]).sum(dim=1) * shares[rows]).sum())
        if self._distributed:
            for parameter in self._parameters:
                distributed.all_reduce(parameter.grad)
        nn.utils.clip_grad_norm_(self._parameters, 1.0)
        schedule = min(progress / _WARM_UP, 1, (1 - progress) / _COOL_DOWN)
        self._adam.param_groups[0]["lr"] = self._learning_rate * schedule
        self._adam.step()

    def state(self) -> ProxyState:
        tensors = {}
        for k, parameter in enumerate(self._parameters):
            tensors[f"{k}"] = parameter.detach()
            tensors |= {f"{k}.{name}": value for name, value in self._adam.state[parameter].items()}
        return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    @torch.no_grad()
    def restore(self, state: ProxyState) -> None:
        for k, parameter in enumerate(self._parameters):
            parameter.copy_(torch.tensor(state[f"{k}"]))
            self._adam.state[parameter] = {
                name.removeprefix(f"{k}."): torch.tensor(array, device=self._device)
                for name, array in state.items()
                if name.startswith(f"{k}.")
            }

    def _micro_batches(self, windows: int) -> list[slice]:
        """Split this process's part of a batch of so many `windows`."""
        rank = distributed.get_rank() if self._distributed else 0
        world_size = distributed.get_world_size() if self._distributed else 1
        stop = windows * (rank + 1) // world_size
        starts = range(windows * rank // world_size, stop, self._micro_batch)
        return [slice(start, min(start + self._micro_batch, stop)) for start in starts]

    def _forward(self, windows: Tokens) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
            losses: Tensor = self._model(torch.from_numpy(windows).to(self._device).long())
        return losses


class TorchSession:
    """A context in which to train transformers: the device, and under torchrun the process group."""

    def __init__(self, device: str | None) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise DsirError(
                "--device cuda: PyTorch finds no GPU. Install its CUDA build, or use --device cpu."
            )
        self._torchrun = distributed.is_available() and distributed.is_torchelastic_launched()
        self.is_leader = not self._torchrun or os.environ["RANK"] == "0"
        self._device = torch.device("cpu")
        if device != "cpu" and torch.cuda.is_available():
            self._device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if self._torchrun else 0)
        self._proxy_ids = count()
        self._alive: WeakSet[_BroadcastProxy] = WeakSet()

    def __enter__(self) -> Self:
        if self._torchrun:
            on_gpu = self._device.type == "cuda"
            if on_gpu:
                torch.cuda.set_device(self._device)
            # Optimizers import this. Once the group exists, it would keep it as a default argument, and the
            # group's threads would then outlive `destroy_process_group` and may abort Python's exit.
            import_module("torch.distributed.nn")
            distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=_TIMEOUT)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # After any other error the processes may be out of step, and torchrun ends them.
        if self._torchrun and (error is None or isinstance(error, DsirError)):
            if self.is_leader:
                _broadcast(None)
            distributed.destroy_process_group()
        if isinstance(error, torch.OutOfMemoryError):
            raise DsirError("The GPU ran out of memory. Choose a smaller --size, or free the GPU.") from error

    def new_proxy(self, spec: ProxySpec, vocabulary_size: int, seed: int) -> Proxy:
        """Make an untrained proxy in every process. This is the leader's `ProxyFactory`."""
        if not self._torchrun:
            return TransformerProxy(spec, vocabulary_size, seed, self._device)
        proxy_id = next(self._proxy_ids)
        _broadcast((proxy_id, "new", ([proxy.id for proxy in self._alive], spec, vocabulary_size, seed)))
        proxy = _BroadcastProxy(proxy_id, TransformerProxy(spec, vocabulary_size, seed, self._device))
        self._alive.add(proxy)
        return proxy

    def follow(self) -> None:
        """Repeat the leader's calls to its proxies, until it leaves the session."""
        proxies: dict[int, TransformerProxy] = {}
        while call := _broadcast(None):
            proxy_id, method, arguments = call
            if method == "new":
                alive, spec, vocabulary_size, seed = arguments
                proxies = {kept: proxies[kept] for kept in alive}
                proxies[proxy_id] = TransformerProxy(spec, vocabulary_size, seed, self._device)
            else:
                getattr(proxies[proxy_id], method)(*arguments)


class _BroadcastProxy:
    """The leader's proxy, which has the other processes repeat each call."""

    def __init__(self, proxy_id: int, local: TransformerProxy) -> None:
        self.id = proxy_id
        self._local = local

    def losses(self, windows: Tokens) -> Floats:
        _broadcast((self.id, "losses", (windows,)))
        return self._local.losses(windows)

    def step(self, windows: Tokens, weights: Floats, progress: float) -> None:
        _broadcast((self.id, "step", (windows, weights, progress)))
        self._local.step(windows, weights, progress)

    def state(self) -> ProxyState:
        return self._local.state()

    def restore(self, state: ProxyState) -> None:
        _broadcast((self.id, "restore", (state,)))
        self._local.restore(state)


def _broadcast(call: Any) -> Any:
    """Return the leader's `call` in every process."""
    objects = [call]
    distributed.broadcast_object_list(objects, src=0, device=torch.device("cpu"))
    return objects[0]
