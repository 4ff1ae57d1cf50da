"""The device, and under torchrun the processes, that transformer proxies run on.

The first process does all that `dsir mix` does. The others touch no file: they repeat each of its calls to a
proxy, on their own copy and their own part of the batch.
"""

import os
from datetime import timedelta
from importlib import import_module
from itertools import count
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import distributed

from dsir.compiled.jit import Floats
from dsir.errors import DsirError
from dsir.mixture.bpe import Tokens
from dsir.mixture.proxy import Proxy, Shape, State
from dsir.mixture.transformer import Transformer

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
