"""Runs a module's forward and backward passes as CUDA graphs, which outlive the trial that captured them.

A graph is tied to the addresses of its tensors. So the graphs belong to a twin of the module, which takes the module's
weights before each pass, gives it the gradients after, and then serves the next module of the same build.
"""

import copy
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from msdf.environment import gpu_preview

_MOST_BEHIND = 8
_behind: deque[tuple[torch.cuda.Event, object]] = deque()  # with the work, which keeps its tensors from being reused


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


def in_background(work: Callable[[], object]) -> None:
    """For work in a twin's backward pass whose result the rest of the pass does not need."""
    own = torch.cuda.current_stream()
    other = _stream(own.device, "beside")
    other.wait_stream(own)
    with torch.cuda.stream(other):
        work()
    _behind.append((other.record_event(), work))
    if len(_behind) > _MOST_BEHIND:
        own.wait_event(_behind.popleft()[0])


@contextmanager
def _branching(stream: torch.cuda.Stream) -> Iterator[None]:
    other = _stream(stream.device, "beside")
    other.wait_stream(stream)
    try:
        yield
    finally:
        stream.wait_stream(other)  # after an error too, or a capture could not end
        _behind.clear()


def gradient_buffer(*weights: Any) -> Tensor:
    """Where the graphs leave the gradients of a twin's weights of one shape, stacked, in float32.

    A backward pass may write there itself, and then gives autograd None.
    """
    if not hasattr(weights[0], "gradient"):
        stacked = weights[0].new_zeros(len(weights), *weights[0].shape, dtype=torch.float32)
        for weight, part in zip(weights, stacked, strict=True):
            weight.gradient = part[None]
        weights[0].stacked = stacked
    return weights[0].stacked if len(weights) > 1 else weights[0].gradient


def _copier(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[], None]:
    """Copies in one call for each pair of dtypes. A mixed list would launch a kernel for each tensor."""
    groups: dict[Hashable, list[tuple[Tensor, Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        groups.setdefault((target.dtype, source.dtype), []).append((target, source))
    lists = [tuple(zip(*pairs, strict=True)) for pairs in groups.values()]

    @torch.no_grad()
    def copy_all() -> None:
        for into, out_of in lists:
            torch._foreach_copy_(into, out_of)

    return copy_all


class _Twin:
    def __init__(self, module: nn.Module, build: Hashable) -> None:
        self.module, self.build = module, build
        self.weights = list(module.parameters())
        # Twins share no stream: a graph's end frees its stream's workspace, which other graphs would still use.
        self.number: int = next(number for number in itertools.count() if all(twin.number != number for twin in _twins))
        self.captures: dict[Hashable, dict[Hashable, _Capture]] = {}  # by the kind of pass, then by its shapes


class _Capture:
    """The forward and backward graphs for one shape. A twin runs one pass at a time, so its captures share memory."""

    def __init__(self, twin: _Twin, run: Callable[..., Tensor], inputs: Sequence[Tensor], warm_up: bool) -> None:
        self.inputs = [each.detach().clone().requires_grad_(each.requires_grad) for each in inputs]
        trained = [weight for weight in twin.weights if weight.requires_grad]
        sources = [*trained, *(each for each in self.inputs if each.requires_grad)]
        self.ahead, self.back = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        device = self.inputs[0].device
        stream = _stream(device, twin.number)
        pools = (each.ahead.pool() for kind in twin.captures.values() for each in kind.values())
        pool = next(pools, torch.cuda.graph_pool_handle())

        def backward(output: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
            with _branching(stream):
                return torch.autograd.grad(output, sources, gradient, allow_unused=True)

        stream.wait_stream(torch.cuda.current_stream())
        # Dropout's masks must not depend on whether this step had to capture.
        with torch.random.fork_rng([device]), torch.cuda.stream(stream):
            if warm_up:  # as a graph must not capture a library's set-up
                backward(output := run(*self.inputs), torch.zeros_like(output))
                del output
            self.gradients = [gradient_buffer(weight)[0] for weight in trained]
            with torch.cuda.graph(self.ahead, pool, stream, "thread_local"), _branching(stream):
                output = run(*self.inputs)
            self.output_gradient = torch.zeros_like(output)
            with torch.cuda.graph(self.back, pool, stream, "thread_local"):
                found = backward(output, self.output_gradient)
                given = [place for place in range(len(trained)) if found[place] is not None]
                _copier([self.gradients[place] for place in given], [found[place].contiguous() for place in given])()
        torch.cuda.current_stream().wait_stream(stream)
        rest = iter(found[len(trained) :])
        self.input_gradients = [next(rest) if each.requires_grad else None for each in self.inputs]
        self.output = output.detach()


class _Replay(torch.autograd.Function):
    """Replays a capture. It sets the weights' gradients directly, because autograd would copy each one.

    `anchor` is any trained weight: autograd calls `backward` only if an input needs a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, capture: _Capture, weights: list[Tensor], earlier: Sequence[Tensor], anchor: Tensor, *inputs: Tensor
    ) -> Tensor:
        ctx.capture, ctx.weights, ctx.earlier = capture, weights, earlier
        for target, source in zip(capture.inputs, inputs, strict=True):
            target.copy_(source)
        capture.ahead.replay()
        return capture.output.to(torch.float32, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        capture, weights = ctx.capture, ctx.weights
        capture.output_gradient.copy_(gradient)
        capture.back.replay()
        if earlier := vars(ctx).pop("earlier"):
            torch._foreach_add_(capture.gradients, earlier)
        for weight, total in zip(weights, capture.gradients, strict=True):
            weight.grad = total
        return None, None, None, None, *(None if each is None else each.clone() for each in capture.input_gradients)


_twins: weakref.WeakSet[_Twin] = weakref.WeakSet()
_idle: list[_Twin] = []


class Graphed:
    """Calls a method of `module` on its twin. A call in training needs its backward pass before the next call.

    Modules with equal `build` and tensor shapes reuse one twin. `prepare` sets a new twin up, such as in bf16.
    """

    def __init__(self, module: nn.Module, build: Hashable, prepare: Callable[[Any], None] = lambda _: None) -> None:
        self.weights: list[Any] = list(module.parameters())
        build = (build, self.weights[0].device, *(each.shape for each in [*self.weights, *module.buffers()]))
        twin = next((each for each in _idle if each.build == build), None)
        _idle[:] = [each for each in _idle if type(each.module) is not type(module)]
        if twin is None:
            prepare(copied := copy.deepcopy(module))
            _twins.add(twin := _Twin(copied, build))
        _copier(list(twin.module.buffers()), list(module.buffers()))()
        self.twin, self._give_weights = twin, _copier(twin.weights, self.weights)
        weakref.finalize(self, _idle.append, twin)

    def __call__(self, method: Callable[..., Tensor], training: bool, *inputs: Tensor, **options: Hashable) -> Tensor:
        twin, trained = self.twin, tuple(weight.requires_grad for weight in self.weights)
        self._give_weights()
        if twin.module.training != training:
            twin.module.train(training)

        def run(*tensors: Tensor) -> Tensor:
            with torch.autocast("cuda", enabled=False):
                return method(twin.module, *tensors, **options)

        if not (torch.is_grad_enabled() and any(trained)):
            with torch.no_grad():
                return run(*inputs).float()
        weights = list(itertools.compress(self.weights, trained))
        # An earlier micro-batch's gradients lie where a warm-up or the graph is about to write.
        earlier = torch._foreach_mul([each.grad for each in weights], 1) if weights[0].grad is not None else ()
        kind = twin.captures.setdefault((method, training, trained, *(each.requires_grad for each in inputs)), {})
        if (shapes := (*options.items(), *(each.shape for each in inputs))) not in kind:
            for weight, wanted in zip(twin.weights, trained, strict=True):
                weight.requires_grad_(wanted)
            with torch.autocast("cuda", enabled=False):
                kind[shapes] = _Capture(twin, run, inputs, warm_up=not (kind and gpu_preview()))
        return _Replay.apply(kind[shapes], weights, earlier, weights[0], *inputs)


def release_memory() -> None:
    """Gives back what the graphs and torch's cache hold."""
    _idle.clear()
    for twin in _twins:
        twin.captures.clear()
    torch.cuda.empty_cache()
