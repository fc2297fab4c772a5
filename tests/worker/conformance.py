"""Runs many small functions through a backend as one piece, and holds each element against torch's."""

import copy
import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from tuner._runtime.backends import BACKENDS
from tuner._runtime.backends.interface import Frozen, Source
from tuner._runtime.backends.support import cache
from tuner._runtime.backends.support.conversions import waited_for
from tuner._runtime.backends.support.layers import use_stock_layers
from tuner._runtime.backends.support.unfused import keep_unfused

ROUNDING = 2.0**-24
# A fiftieth of the product's tolerance. An exponential's own argument can bring a quarter of it.
RELATIVE = 2e-5
# A sum of hundreds of terms in another order is off by about this many times what rounding its terms does.
REORDERED = 100
# The runtimes flush numbers to zero below about 1e-38, and an activation may then multiply them by a hundred.
TINY = 1e-35
# OpenVINO's exponential overflows a little early. As with any that does, torch then runs the piece.
HUGE = 2e38


@dataclass(frozen=True)
class Sample:
    """The function's parameters are named after `INPUTS`."""

    function: Callable
    # "exact"; "each", for an error relative to the element; or "sum", which also allows what rounding terms does.
    kind: str
    # Given the inputs, the size of the terms that cancel inside torch's own kernel.
    cancelling: Callable | None = None

    @property
    def inputs(self):
        return list(inspect.signature(self.function).parameters)


def _edges(shape):
    plain = torch.tensor([0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 6, 0.49999997, 0.99999994, 1.0000001, 2**23 + 1, 2**31, 3e9])
    count = math.prod(shape)
    kinds = [plain[torch.randint(len(plain), (count,))], torch.randn(count), 25 * torch.rand(count)]
    kinds += [110 * torch.rand(count), 10 ** (16 * torch.rand(count) - 8), 10 ** (60 * torch.rand(count) - 30)]
    chosen = torch.stack(kinds).gather(0, torch.randint(len(kinds), (1, count)))
    return (chosen * (2 * torch.randint(2, (count,)) - 1)).view(shape)


VALUES = {
    "ordinary": torch.randn,
    "constant": lambda shape: torch.full(shape, 1013.3),
    "offset": lambda shape: 1000 + torch.randn(shape),
    "zeros": torch.zeros,
    "ties": lambda shape: torch.randint(-2, 3, shape) / 2,
    "negative": lambda shape: -1 - 30 * torch.rand(shape),
    "wide": lambda shape: 30 * torch.randn(shape),
    "tiny": lambda shape: 1e-9 * torch.randn(shape),
    "huge": lambda shape: 1e9 * torch.randn(shape),
}


def _values(shape, name):
    return VALUES[name](shape)


def _bounded(shape, name):
    """Scores of a million would make a softmax a matter of luck."""
    return VALUES[name](shape).fmod(4)


def _mask(shape, name):
    """Each but the ordinary one has rows that are empty and rows that are full."""
    if name == "ordinary":
        return (torch.rand(shape) < 0.5).index_fill(-1, torch.tensor(0), True)
    return torch.rand(shape) < torch.randint(3, (*shape[:-1], 1)) / 2


def _edge_values(shape, name):
    return _edges(shape)


# A letter is a size that is swept.
INPUTS = {
    "x": (("h", "w", 12), _edge_values),
    "y": (("h", "w", 12), _edge_values),
    "flags": (("h", "w", 12), _mask),
    "others": (("h", "w", 12), _mask),
    "rows": (("b", "h", "w"), _values),
    "more": (("b", "h", "w"), _values),
    "tokens": (("b", "h", 16), _values),
    "long": (("b", 500), _values),
    "signal": (("b", 8, "w"), _values),
    "image": (("b", 8, "h", "w"), _values),
    "large": (("b", 8, "H", "W"), _values),
    "picture": (("b", 8, 14, 26), _values),
    "volume": (("b", 8, 5, "h", "w"), _values),
    "steps": (("b", 5, 16), _bounded),
    "query": (("b", 4, "h", 16), _bounded),
    "key": (("b", 4, "w", 16), _bounded),
    "value": (("b", 4, "w", 16), _values),
    "seen": (("b", 1, "h", "w"), _mask),
    "padding": (("b", "h"), _mask),
    "text": (("b", "h", 16), _bounded),
    "counts": (("b", 300), lambda shape, name: torch.arange(1, 301).repeat(shape[0], 1)),
    "ids": (("b", "h"), lambda shape, name: torch.randint(16, shape)),
}
# Odd and even sizes, sizes around the widths of vectors, and pairs whose ratio fp32 rounds the wrong way.
SIZES = [
    dict(zip("bhwHW", sizes, strict=True))
    for sizes in [
        (3, 14, 26, 46, 22),
        (2, 9, 33, 7, 9),
        (1, 8, 8, 16, 8),
        (2, 7, 64, 41, 82),
        (1, 17, 15, 34, 55),
        (4, 12, 19, 5, 74),
        (1, 6, 130, 3, 37),
    ]
]


def inputs_for(sample, sizes, values):
    made = []
    for shape, make in map(INPUTS.get, sample.inputs):
        made.append(make(tuple(sizes.get(size, size) for size in shape), values))
    return made


def traced(sample):
    return fx.symbolic_trace(sample.function).eval()


def _joined(modules):
    """Each has inputs of its own, so that it is fused as it would be alone."""
    graph, constants, outputs = fx.Graph(), {}, []
    given = {
        node: graph.placeholder(f"input_{index}_{node.name}")
        for index, module in enumerate(modules)
        for node in module.graph.find_nodes(op="placeholder")
    }
    for module in modules:
        for node in module.graph.find_nodes(op="get_attr"):
            name = f"constant_{len(constants)}"
            constants[name], given[node] = getattr(module, node.target).clone(), graph.get_attr(name)
            given[node].meta["sizes"] = constants[name].shape
        outputs.append(graph.graph_copy(module.graph, given))
    graph.output(tuple(outputs))
    return fx.GraphModule(constants, graph).eval()


def noted(module, *calls):
    """With the sizes that a capture notes. One that differs between the calls is free."""
    runs = [fx.Interpreter(module, garbage_collect_values=False) for _ in calls]
    for run, inputs in zip(runs, calls, strict=True):
        run.run(*map(torch.clone, inputs))
    for node in module.graph.nodes:
        node.meta["is_written_later"] = True
        if torch.is_tensor(runs[0].env[node]):
            sizes = zip(*(run.env[node].shape for run in runs), strict=False)
            node.meta["sizes"] = [each[0] if len(set(each)) == 1 else str(each) for each in sizes]
    return module


def _prepared(backend, samples, modules, sizes, is_free):
    example = [each for sample in samples for each in inputs_for(sample, sizes, "ordinary")]
    declared = [INPUTS[name][0] for sample in samples for name in sample.inputs]
    shapes = [[-1 if is_free and size in sizes else sizes.get(size, size) for size in shape] for shape in declared]
    piece = noted(_joined(modules), example)
    if not BACKENDS[backend].own_runtime:
        use_stock_layers(piece)
        keep_unfused(piece)
    state = Frozen(cache.key(piece.state_dict()), lambda: True)
    return waited_for(lambda: BACKENDS[backend].prepare(Source(piece, tuple(example), shapes, "fp32", False, state)))


class _Rounding(fx.Interpreter):
    """Moves each value by as much as fp32 rounds it. Equal numbers move alike, so a constant row stays one."""

    def __init__(self, module, seed):
        super().__init__(module)
        self._seed = seed

    def run_node(self, n):
        value = super().run_node(n)
        if not (torch.is_tensor(value) and value.is_floating_point()):
            return value
        mantissa, exponent = torch.frexp(value.nan_to_num(0, 0, 0))
        noise = ((mantissa + 2 * exponent) * self._seed).remainder(1)
        return value * (1 + ROUNDING * (2 * noise - 1))


def _allowed(sample, wide, inputs, want):
    if sample.kind == "exact":
        return TINY
    doubles = [each.double() if each.is_floating_point() else each for each in inputs]
    allowed = TINY + RELATIVE * want.double().abs()
    if sample.cancelling:
        allowed = allowed + 8 * ROUNDING * sample.cancelling(*doubles)
    if sample.kind == "sum":
        exact = wide(*map(torch.clone, doubles))
        moved = [_Rounding(wide, 1e9 * math.sqrt(seed)).run(*doubles) - exact for seed in (2, 3, 5, 7, 11)]
        allowed = allowed + 2 * (want - exact).abs() + REORDERED * torch.stack(moved).abs().amax(0)
    return allowed


def _fault(sample, module, wide, inputs, got):
    want = module(*map(torch.clone, inputs))
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"the form {got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
    if got.equal(want):
        return None
    # A piece finds out that torch would leave the finite numbers from the runtime doing so too.
    is_close = (got.double() - want.double()).abs() <= _allowed(sample, wide, inputs, want)
    if (wrong := ~torch.where(got.isfinite(), is_close & want.isfinite(), ~(want.double().abs() < HUGE))).any():
        given = [each[wrong][:3].tolist() for each in inputs if each.shape == want.shape]
        return f"{got[wrong][:3].tolist()} for {want[wrong][:3].tolist()}, in {int(wrong.sum())} places, from {given}"
    return None


@torch.no_grad()
def faults(backend, samples, *, fixed=None):
    """The first fault of each sample that has one, by name. Sizes are swept unless they are `fixed`."""
    modules = [traced(sample) for sample in samples.values()]
    wides = [copy.deepcopy(module).double() for module in modules]
    run = _prepared(backend, list(samples.values()), modules, fixed or SIZES[0], is_free=not fixed)
    calls = [(fixed or SIZES[1], values) for values in VALUES]
    calls += [] if fixed else itertools.product(SIZES, ("ordinary", "negative"))
    found = {}
    for sizes, values in calls:
        inputs = [inputs_for(sample, sizes, values) for sample in samples.values()]
        outputs = run(*(each.clone() for own in inputs for each in own))
        for name, *case in zip(samples, samples.values(), modules, wides, inputs, outputs, strict=True):
            if name not in found and (fault := _fault(*case)):
                found[name] = f"{fault}, with {values} values at {list(sizes.values())}"
    return found
