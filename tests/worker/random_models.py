"""Small models that read, write and branch in random ways, with changes to make to them and odd inputs to give them."""

import collections
import contextvars
import dataclasses
import enum
import functools
import math
import os
import random
import threading
import types

import numpy as np
import torch
from torch import nn
from torch.nn import functional

WIDTH, WORDS = 8, 20


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


class Mode(enum.Enum):
    PLAIN = 1.0
    OTHER = 2.0


class World:
    """All that a model can reach from outside itself. Each model has its own, and its own class."""

    def __init__(self, name):
        self.name = f"RANDOM_MODEL_{name}"
        os.environ[self.name] = "1"
        self.module = types.ModuleType(self.name)
        self.module.value = 1.0
        exec("def read(): return value", vars(self.module))
        self.variable, self.local = contextvars.ContextVar(name, default=1.0), threading.local()
        self.nested, self.slots, self.members, self.items = {"head": {"value": 1.0}}, Slotted(), {"a"}, [1.0]
        self.queue, self.tensor, self.array = (
            collections.deque([1.0], maxlen=3),
            torch.ones(WIDTH),
            torch.ones(1).numpy(),
        )
        self.local.value, self.mode, self.function = 1.0, Mode.PLAIN, torch.tanh
        self.ordered, self.counter = collections.OrderedDict(a=1.0, b=2.0), collections.Counter(a=1)
        self.cached = functools.lru_cache(lambda: self.nested["head"]["value"])
        self.partial = functools.partial(torch.mul, other=1.0)
        self.log, self.totals, self.recent, self.last = [], {}, collections.deque(maxlen=2), None
        self.draws = random.Random(0)


def _set(owner, name):
    return lambda m, n: setattr(owner(m), name, n)


# How a model reads a setting, and how the program then changes it to the number n.
READS = {
    "attribute": (lambda m, h: h * m.gain, _set(lambda m: m, "gain")),
    "class attribute": (lambda m, h: h * m.shared, _set(type, "shared")),
    "global": (lambda m, h: h * m.world.module.read(), _set(lambda m: m.world.module, "value")),
    "nested": (lambda m, h: h * m.world.nested["head"]["value"], lambda m, n: m.world.nested["head"].update(value=n)),
    "slots": (lambda m, h: h * m.world.slots.value, _set(lambda m: m.world.slots, "value")),
    "set size": (lambda m, h: h * len(m.world.members), lambda m, n: m.world.members.add(n)),
    "set member": (lambda m, h: h * 2 if "a" in m.world.members else h, lambda m, n: m.world.members.__ixor__({"a"})),
    "list": (lambda m, h: h * m.world.items[-1], lambda m, n: m.world.items.append(n)),
    "deque": (lambda m, h: h * sum(m.world.queue), lambda m, n: m.world.queue.append(n)),
    "new key": (lambda m, h: h * m.world.nested.get("new", 1), lambda m, n: m.world.nested.update(new=n)),
    "new attribute": (lambda m, h: h * getattr(m, "extra", 1), _set(lambda m: m, "extra")),
    "order": (
        lambda m, h: h * next(iter(m.world.ordered.values())),
        lambda m, n: m.world.ordered.move_to_end(next(iter(m.world.ordered))),
    ),
    "counter": (lambda m, h: h * m.world.counter["a"], lambda m, n: m.world.counter.update("a")),
    "tensor": (lambda m, h: h * m.world.tensor, lambda m, n: m.world.tensor.data.fill_(n)),
    "array": (lambda m, h: h * torch.as_tensor(m.world.array), lambda m, n: m.world.array.fill(n)),
    "context": (lambda m, h: h * m.world.variable.get(), lambda m, n: m.world.variable.set(n)),
    "thread": (lambda m, h: h * m.world.local.value, _set(lambda m: m.world.local, "value")),
    "environment": (
        lambda m, h: h * float(os.environ[m.world.name]),
        lambda m, n: os.environ.update({m.world.name: str(n)}),
    ),
    "getenv": (lambda m, h: h * float(os.getenv(m.world.name)), lambda m, n: os.environ.update({m.world.name: str(n)})),
    "enum": (lambda m, h: h * m.world.mode.value, lambda m, n: setattr(m.world, "mode", Mode(3 - m.world.mode.value))),
    "function": (lambda m, h: m.world.function(h), lambda m, n: setattr(m.world, "function", lambda h: h * n)),
    "partial": (lambda m, h: m.world.partial(h), lambda m, n: m.world.partial.keywords.update(other=n)),
    "memo": (lambda m, h: h * m.world.cached(), lambda m, n: m.world.nested["head"].update(value=n)),
    "method": (lambda m, h: m.finish(h), lambda m, n: setattr(type(m), "finish", lambda _, h: h * n)),
    "own method": (lambda m, h: m.finish(h), lambda m, n: setattr(m, "finish", lambda h: h * n)),
    "own forward": (lambda m, h: m.act(h), lambda m, n: setattr(m.act, "forward", lambda h: h * n)),
    "layer's setting": (lambda m, h: m.act(h), _set(lambda m: m.act, "negative_slope")),
    "layer": (lambda m, h: m.act(h), lambda m, n: setattr(m, "act", nn.LeakyReLU(n))),
    "hook": (lambda m, h: m.act(h), lambda m, n: m.act.register_forward_hook(lambda _, __, y: y * n)),
    "buffer": (lambda m, h: h * m.scale, lambda m, n: setattr(m, "scale", torch.full((WIDTH,), n))),
}


def _count(m, h):
    m.calls += 1
    return h


def _keep(m, h):
    m.world.last = h.detach()
    return h


def _new_peak(m, h):
    m.peak = torch.maximum(m.peak, h.detach().abs().max().float())
    return h


def _total(m, h):
    m.world.totals["sum"] = m.world.totals.get("sum", 0) + h.detach().sum()
    return h


def _new_data(m, h):
    m.scale.data = m.scale * 0.5
    return h * m.scale


def _through_a_view(m, h):
    h = h * 1
    half = h[..., :4]
    half.mul_(2)
    return h


def _guarded_lookup(m, h):
    try:
        return h + m.words(m.ids)
    except IndexError:
        return -h


WRITES = {
    "count": _count,
    "keep": _keep,
    "assign buffer": _new_peak,
    "add to buffer": lambda m, h: h * m.steps.add_(1),
    "append": lambda m, h: m.world.log.append(h.detach()) or h,
    "bounded queue": lambda m, h: m.world.recent.append(h.detach().sum()) or h + sum(m.world.recent),
    "total": _total,
    "new data": _new_data,
    "numpy draw": lambda m, h: h * np.random.rand(),
    "view": _through_a_view,
    "torch draw": lambda m, h: h + torch.randn(WIDTH),
    "python draw": lambda m, h: h * random.uniform(1, 2),
    "own generator": lambda m, h: h * m.world.draws.uniform(1, 2),
}
BRANCHES = {
    "on values": lambda m, h: h if h.sum() > 0 else -h,
    "on shape": lambda m, h: h.relu() if len(h) > 3 else h.tanh(),
    "item": lambda m, h: h * (h.detach().sum() > 0).sum().item(),
    "rows that pass": lambda m, h: h + h[h[:, 0] > 0].sum(),
    "except": _guarded_lookup,
}
ARITHMETIC = {
    "relu": lambda m, h: h.relu(),
    "root": lambda m, h: (h + 3).sqrt().relu(),
    "ratio": lambda m, h: (h / h.relu().sum(1, keepdim=True)).clamp(-5, 5),
    "pool": lambda m, h: functional.max_pool1d(h[:, None], 3, 1, 1)[:, 0],
    "convolution": lambda m, h: m.conv(h.view(-1, 2, 2, 2)).view(-1, WIDTH),
    "norm": lambda m, h: functional.layer_norm(h, (WIDTH,)),
    "lookup": lambda m, h: h + m.words(m.ids),
    "hash": lambda m, h: h + m.words((m.ids * 100_003 + 7) % WORDS),
    "choice": lambda m, h: h + m.words(h.argmax(1)),
    "double": lambda m, h: ((h.double() + 1e9) - 1e9).to(h.dtype),
    "halves": lambda m, h: torch.cat(h.chunk(2, 1)[::-1], 1),
}
STEPS = {name: step for name, (step, _) in READS.items()} | WRITES | BRANCHES | ARITHMETIC


def _fused_update(m, n):
    weight = m.last.weight
    weight.grad = torch.zeros_like(weight).index_fill(0, torch.tensor(0), n)
    torch.optim.SGD([weight], lr=1, fused=True).step()


# A write to one weight, by each route.
ROUTES = {
    "in place": lambda m, n: m.first.weight.detach()[0].fill_(n),
    "data": lambda m, n: m.first.weight.data[0].fill_(n),
    "other data": lambda m, n: setattr(m.last.bias, "data", torch.full((WIDTH,), n)),
    "numpy": lambda m, n: m.last.weight.detach().numpy()[0].fill(n),
    "old alias": lambda m, n: m.alias[0][0].fill_(n),
    "dlpack": lambda m, n: torch.from_dlpack(torch.utils.dlpack.to_dlpack(m.last.weight.detach()))[0].fill_(n),
    "fused update": _fused_update,
    "storage": lambda m, n: torch.empty(0).set_(m.first.weight.untyped_storage())[:2].fill_(n),
    "new parameter": lambda m, n: setattr(m.last, "bias", nn.Parameter(torch.full((WIDTH,), n))),
    "state dict": lambda m, n: m.load_state_dict({"first.bias": torch.full((WIDTH,), n)}, strict=False),
}


def build(name, steps):
    """The same weights every time."""

    class Model(nn.Module):
        shared = 1.0

        def __init__(self):
            super().__init__()
            self.first, self.middle, self.last = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
            self.words, self.act = nn.Embedding(WORDS, WIDTH), nn.LeakyReLU(0.1)
            self.conv = nn.Conv2d(2, 2, 1) if "convolution" in steps else None
            self.world, self.gain, self.calls, self.ids = World(name), 1.0, 0, None
            self.steps_in_turn, self.alias = [STEPS[step] for step in steps], [self.middle.weight.data]
            for buffer, value in {"scale": torch.ones(WIDTH), "peak": torch.zeros(()), "steps": torch.ones(())}.items():
                self.register_buffer(buffer, value)

        def finish(self, h):
            return h

        def forward(self, x, ids):
            self.ids, h = ids, self.first(x)
            for step in self.steps_in_turn:
                h = self.middle(step(self, h))
            return self.last(h), ids * 3

    torch.manual_seed(0)
    return Model().eval()


def state_of(model):
    world = model.world
    own = model.calls, world.last, world.log, world.totals, list(world.recent), world.draws.getstate()
    return dict(model.state_dict()), *own, random.getstate(), torch.get_rng_state()


def ordinary_input(rows, generator):
    return torch.randn(rows, WIDTH, generator=generator), torch.randint(WORDS, (rows,), generator=generator)


def _with(x, value):
    x[1, 2] = value
    return x


ODD_INPUTS = {
    "nan": lambda x, ids: (_with(x, math.nan), ids),
    "infinity": lambda x, ids: (_with(x, math.inf), ids),
    "minus infinity": lambda x, ids: (_with(x, -math.inf), ids),
    "large": lambda x, ids: (x * 100, ids),
    "zeros": lambda x, ids: (x * 0, ids),
    "unknown id": lambda x, ids: (x, ids + WORDS),
    "negative id": lambda x, ids: (x, ids - WORDS),
    "huge id": lambda x, ids: (x, ids + 3_000_000_000),
    "float64": lambda x, ids: (x.double(), ids),
    "wrong width": lambda x, ids: (x[:, 1:], ids),
    "not contiguous": lambda x, ids: (x.t().contiguous().t(), ids),
}
