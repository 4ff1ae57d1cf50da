"""The judge's forward and backward passes in C++, for a processor with AVX-512 VNNI. It needs g++."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import nn

SOURCE = Path(__file__).with_suffix(".cpp")
IS_AVAILABLE = bool(torch.cpu.get_capabilities().get("avx512_vnni") and shutil.which("g++"))


@cache
def compiled(**sizes):
    """Return the function `summed_loss`, compiled for a model of these sizes."""
    flags = ["-O3", "-march=native", "-mprefer-vector-width=512", "-ffast-math", "-fPIC", "-c"]
    flags.append("-fno-gnu-unique")  # or the libraries for two sizes would share their static buffers
    flags += [f"-D{name}={size}" for name, size in sizes.items()]
    with tempfile.TemporaryDirectory(prefix="dsir-judge-") as folder:
        # Linking with -ffast-math would change the arithmetic of the whole process.
        subprocess.run(["g++", *flags, SOURCE, "-o", "judge.o"], cwd=folder, check=True)
        subprocess.run(["g++", "-shared", "judge.o", "-o", "judge.so"], cwd=folder, check=True)
        function = ctypes.CDLL(f"{folder}/judge.so").summed_loss
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p]
    function.restype = ctypes.c_double
    return function


class FastTransformer(nn.Module):
    """Stands in for a `judge.Transformer`, and starts from its weights. They are one flat parameter."""

    def __init__(self, model):
        super().__init__()
        vocabulary, width = model.tokens.shape
        layers = len(model.blocks) - 1
        self.summed_loss = compiled(
            VOCABULARY=vocabulary, WIDTH=width, LAYERS=layers, CONTEXT=len(model.positions)
        )
        self.weights = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())

    def forward(self, windows):
        windows = windows.int().contiguous()
        return self.summed_loss(self.weights.data_ptr(), windows.data_ptr(), len(windows), None)

    def backward(self, windows, scale):
        windows = windows.int().contiguous()
        gradient = torch.zeros_like(self.weights)
        self.summed_loss(self.weights.data_ptr(), windows.data_ptr(), len(windows), gradient.data_ptr())
        self.weights.grad = gradient.mul_(scale)
