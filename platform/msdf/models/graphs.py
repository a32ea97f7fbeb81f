"""Runs a module's forward and backward passes as CUDA graphs, which outlive the trial that captured them.

A graph is tied to the addresses of its tensors. So the graphs belong to a twin of the module, which takes the module's
weights before each pass, gives it the gradients after, and then serves the next module of the same build.
"""

import copy
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


@cache
def _stream(device: torch.device, purpose: int | str) -> torch.cuda.Stream:
    """One stream for each purpose, reused because torch keeps a cuBLAS workspace for every stream."""
    return torch.cuda.Stream(device)


def side_by_side(first: Callable[[], Tensor], second: Callable[[], Tensor], device: torch.device) -> list[Tensor]:
    """Runs two functions on separate streams, for work that is too small to fill the GPU."""
    own, other = torch.cuda.current_stream(), _stream(device, "beside")
    other.wait_stream(own)
    with torch.cuda.stream(other):
        later = second()
    results = [first(), later]
    own.wait_stream(other)
    return results


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any, stream: torch.cuda.Stream) -> Iterator[None]:
    other = _stream(stream.device, "beside")
    with torch.cuda.graph(graph, pool, stream, "thread_local"):
        other.wait_stream(stream)
        try:
            yield
        finally:
            stream.wait_stream(other)  # an error may leave a branch open, and then the capture cannot end


def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies in one call for each pair of dtypes. A mixed list would launch a kernel for each tensor."""
    groups: dict[Hashable, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        groups.setdefault((target.dtype, source.dtype), []).append((target, source))
    with torch.no_grad():
        for pairs in groups.values():
            torch._foreach_copy_([pair[0] for pair in pairs], [pair[1] for pair in pairs])


class _Twin:
    def __init__(self, module: nn.Module, build: Hashable) -> None:
        self.module, self.build = module, build
        self.weights = list(module.parameters())
        self.gradients = [torch.empty_like(weight, dtype=torch.float32) for weight in self.weights]
        # Twins share no stream: a graph's end frees its stream's workspace, which other graphs would still use.
        self.number: int = next(number for number in itertools.count() if all(twin.number != number for twin in _twins))
        self.captures: dict[Hashable, _Capture] = {}


class _Capture:
    """The forward and backward graphs for one shape. A twin runs one pass at a time, so its captures share memory."""

    def __init__(self, twin: _Twin, run: Callable[..., Tensor], inputs: Sequence[Tensor]) -> None:
        self.inputs = [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]
        trained = [place for place, weight in enumerate(twin.weights) if weight.requires_grad]
        self.trained, self.gradients = trained, [twin.gradients[place] for place in trained]
        sources = [twin.weights[place] for place in trained] + [each for each in self.inputs if each.requires_grad]
        self.ahead, self.back = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        device = self.inputs[0].device
        stream = _stream(device, twin.number)
        pool = next((each.ahead.pool() for each in twin.captures.values()), torch.cuda.graph_pool_handle())
        stream.wait_stream(torch.cuda.current_stream())
        # Dropout's masks must not depend on whether this step had to capture.
        with torch.random.fork_rng([device]), torch.cuda.stream(stream):
            trial_run = run(*self.inputs)  # a warm-up, as a graph must not capture a library's set-up
            self.output_gradient = torch.zeros_like(trial_run)
            torch.autograd.grad(trial_run, sources, self.output_gradient)
            del trial_run
            with _capturing(self.ahead, pool, stream):
                output = run(*self.inputs)
            with _capturing(self.back, pool, stream):
                found = torch.autograd.grad(output, sources, self.output_gradient)
                _copy_all(self.gradients, [each.contiguous() for each in found[: len(trained)]])
        torch.cuda.current_stream().wait_stream(stream)
        rest = iter(found[len(trained) :])
        self.input_gradients = [next(rest) if each.requires_grad else None for each in self.inputs]
        self.output = output.detach()


class _Replay(torch.autograd.Function):
    """Replays a capture. It sets the weights' gradients directly, because autograd would copy each one.

    `anchor` is any trained weight: autograd calls `backward` only if an input needs a gradient.
    """

    @staticmethod
    def forward(ctx: Any, capture: _Capture, weights: list[Tensor], anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.capture, ctx.weights = capture, weights
        _copy_all(capture.inputs, inputs)
        capture.ahead.replay()
        return capture.output.to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        capture, weights = ctx.capture, ctx.weights
        # Save an earlier micro-batch's gradients, which the graph is about to overwrite.
        earlier = weights[0].grad is not None and torch._foreach_mul([weight.grad for weight in weights], 1)
        capture.output_gradient.copy_(gradient)
        capture.back.replay()
        if earlier:
            torch._foreach_add_(capture.gradients, earlier)
        for weight, total in zip(weights, capture.gradients, strict=True):
            weight.grad = total
        return None, None, None, *(None if each is None else each.clone() for each in capture.input_gradients)


_twins: weakref.WeakSet[_Twin] = weakref.WeakSet()
_idle: list[_Twin] = []


class Graphed:
    """Calls a method of `module` on its twin. A call in training needs its backward pass before the next call.

    Modules with equal `build` and tensor shapes reuse one twin. `prepare` sets a new twin up, such as in bf16.
    """

    def __init__(self, module: nn.Module, build: Hashable, prepare: Callable[[Any], None]) -> None:
        self.weights = list(module.parameters())
        build = (build, self.weights[0].device, *(each.shape for each in [*self.weights, *module.buffers()]))
        twin = next((each for each in _idle if each.build == build), None)
        _idle[:] = [each for each in _idle if type(each.module) is not type(module)]
        if twin is None:
            prepare(copied := copy.deepcopy(module))
            _twins.add(twin := _Twin(copied, build))
        _copy_all(list(twin.module.buffers()), list(module.buffers()))
        self.twin = twin
        weakref.finalize(self, _idle.append, twin)

    def __call__(self, method: Callable[..., Tensor], training: bool, *inputs: Tensor, **options: Hashable) -> Tensor:
        twin, trained = self.twin, tuple(weight.requires_grad for weight in self.weights)
        _copy_all(twin.weights, self.weights)
        if twin.module.training != training:
            twin.module.train(training)

        def run(*tensors: Tensor) -> Tensor:
            with torch.autocast("cuda", enabled=False):
                return method(twin.module, *tensors, **options)

        if not (torch.is_grad_enabled() and any(trained)):
            with torch.no_grad():
                return run(*inputs).float()
        key = (method, training, trained, *options.items(), *((each.shape, each.requires_grad) for each in inputs))
        if key not in twin.captures:
            for weight, wanted in zip(twin.weights, trained, strict=True):
                weight.requires_grad_(wanted)
            with torch.autocast("cuda", enabled=False):
                twin.captures[key] = _Capture(twin, run, inputs)
        capture = twin.captures[key]
        weights = [self.weights[place] for place in capture.trained]
        return _Replay.apply(capture, weights, weights[0], *inputs)


def release_memory() -> None:
    """Gives back what the graphs and torch's cache hold."""
    _idle.clear()
    for twin in _twins:
        twin.captures.clear()
    torch.cuda.empty_cache()
