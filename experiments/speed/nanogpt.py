"""nanoGPT's side: the model of a checkout, in the loop that its `train.py` has on a CPU."""

import contextlib
import functools
import importlib.util
import io
import sys
import time
from pathlib import Path
from typing import Any

import machine
import torch
from language import HEADS, LAYERS, SYMBOLS, WIDTH, Shape


def require(checkout: Path) -> str:
    _module(checkout)
    return torch.__version__


@functools.cache
def _module(checkout: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location("nanogpt_model", checkout / "model.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _start(checkout: Path, shape: Shape, compiled: bool) -> tuple[Any, Any]:
    """It has no biases, as in `train.py`, and so does a little less work than our `gpt2`."""
    torch.set_num_threads(1)
    module, sizes = _module(checkout), (shape.context, SYMBOLS, LAYERS, HEADS, WIDTH)
    with contextlib.redirect_stdout(io.StringIO()):
        model = module.GPT(module.GPTConfig(*sizes, shape.dropout, bias=False))
        optimizer = model.configure_optimizers(0.1, 1e-3, (0.9, 0.99), "cpu")
    return torch.compile(model, dynamic=False) if compiled else model, optimizer


def _batch(shape: Shape) -> tuple[Any, Any]:
    """Random tokens cost less than the windows that it would read from a file."""
    tokens = torch.randint(SYMBOLS, (shape.batch, shape.context + 1))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def rate(checkout: Path, shape: Shape, compiled: bool) -> float:
    """Steps a second. The first call compiles."""
    model, optimizer = _start(checkout, shape, compiled)
    began = time.perf_counter()
    for _ in range(shape.steps):
        model(*_batch(shape))[1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    return shape.steps / (time.perf_counter() - began)


def scoring(checkout: Path, shape: Shape, compiled: bool) -> tuple[float, float]:
    """The seconds to score one window, and the most memory that this process has had."""
    model = _start(checkout, shape, compiled)[0].eval()
    began = time.perf_counter()
    with torch.no_grad():
        model(*_batch(shape))[1].item()
    return time.perf_counter() - began, machine.peak_memory()
