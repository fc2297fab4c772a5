"""Calls and changes that a captured or converted model would get wrong."""

import collections
import copy
import dataclasses
import inspect
import io
import pickle
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.worker.support import Images, Text, error, fast, has_bf16, mlp, observed, text
from tuner._runtime.backends.support import denormals
from tuner._runtime.fast_path.model_guard import guard_model

CAPTURING = ["traced", "openvino"]


class Custom(nn.Module):
    """A perceptron inside any forward function."""

    def __init__(self, forward):
        super().__init__()
        self.body, self.run, self.factor = mlp(), forward, 1.0

    def forward(self, x):
        return self.run(self, x)


class Result(dict):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class Scores:
    logits: torch.Tensor


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("options", [{"backend": "traced"}, pytest.param({"dtype": "bf16"}, marks=has_bf16)], ids=str)
@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda y: Result(logits=y), lambda out: out["logits"]),
        (Scores, lambda out: out.logits),
        (lambda y: torch.distributions.Normal(y, 1.0), lambda out: out.mean),
    ],
    ids=["dict subclass", "dataclass", "distribution"],
)
def test_outputs_in_a_class_of_their_own_are_fresh_and_fp32(wrap, unwrap, options):
    model = Custom(lambda self, x: wrap(self.body(x))).eval()
    plain = copy.deepcopy(model)
    context = fast(model, torch.randn(8, 16), **options)
    for x in torch.randn(3, 8, 16):
        got, want = model(x), plain(x)
        assert type(got) is type(want) and unwrap(got).dtype == torch.float32
        assert error(unwrap(got), unwrap(want)) < 0.02
    seen = observed(context, lambda: model(x))
    assert {"backend": seen.backend, "dtype": seen.dtype}.items() >= options.items()


@pytest.mark.parametrize("backend", CAPTURING)
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: sum(self.body(x[:, step]) for step in range(x.shape[1])),
        lambda self, x: self.body(x).sum(1) / len(x[0]),
        # The two branches agree on positive inputs, which is all that the check of a new shape gets.
        lambda self, x: self.body(x.relu() if x.shape[1] > 5 else x),
        lambda self, x: self.body(x) if x.min() >= 0 else -self.body(x),
        lambda self, x: self.body(x) * (x.min() >= 0).item(),
    ],
    ids=["loop", "length", "branch on shape", "branch on data", "item"],
)
def test_control_flow_is_never_frozen(forward, backend):
    model = Custom(forward).eval()
    plain = copy.deepcopy(model)
    fast(model, torch.rand(2, 3, 16), backend=backend)
    for length in (3, 4, 7):
        for x in (torch.rand(2, length, 16), torch.randn(2, length, 16)):
            assert model(x).allclose(plain(x), atol=1e-4)


def assign_data(model):
    model.body[0].weight.data = torch.randn(64, 16)


@pytest.mark.parametrize("backend", ["traced", "packed"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.body[0].weight[0, 0].add_(5),
        lambda model: model.body[0].weight.data.mul_(2),
        assign_data,
        lambda model: setattr(model.body[2], "bias", nn.Parameter(torch.ones(4))),
        lambda model: setattr(model, "factor", 3.0),
        lambda model: model.body.append(nn.Tanh()),
        lambda model: model.body[1].register_forward_hook(lambda module, args, output: output + 1),
        lambda model: model.register_forward_pre_hook(lambda module, args: args[0] * 2),
    ],
    ids=["one weight", "through data", "new data", "new parameter", "attribute", "new layer", "hook", "root hook"],
)
def test_a_change_to_the_model_takes_effect_at_the_next_call(change, backend):
    model, x = Custom(lambda self, x: self.body(x) * self.factor).eval(), torch.randn(8, 16)
    fast(model, x, backend=backend)
    before = model(x)
    change(model)
    want = copy.deepcopy(model)(x)
    assert error(before, want) > 0.01 and error(model(x), want) < 1e-5


def test_other_weights_for_one_call_are_used():
    model, other, x = mlp().eval(), mlp(), torch.randn(8, 16)
    fast(model, x, backend="traced")
    assert error(torch.func.functional_call(model, dict(other.named_parameters()), x), other(x)) < 1e-5


def test_a_model_that_keeps_state_sees_each_call_once():
    def counting(self, x):
        self.calls.append(x)
        return self.body(x) * len(self.calls)

    model, x = Custom(counting).eval(), torch.randn(8, 16)
    model.calls = []
    context = fast(model, x, backend="packed")
    first = model(x)
    assert error(model(x), 2 * first) < 1e-5 and len(model.calls) == 2
    assert observed(context, lambda: model(x)).backend == "packed"


def test_a_model_that_sets_itself_up_at_its_first_call_takes_the_fast_path():
    def noting(self, x):
        self.scale = self.scale or 2
        return self.body(x) * self.scale

    model, x = Custom(noting).eval(), torch.randn(8, 16)
    model.scale = None
    context = fast(model, x, backend="traced")
    assert error(model(x), 2 * model.body(x)) < 1e-5 and model.scale == 2
    model(x)
    assert observed(context, lambda: model(x)).backend == "traced" and context.refusals == []


def test_a_model_that_writes_to_its_input_still_does_so_once():
    model, x = Custom(lambda self, x: self.body(x.add_(1))).eval(), torch.zeros(8, 16)
    fast(model, x, backend="traced")
    model(x)
    assert x.eq(1).all()


def test_arguments_that_are_not_tensors_count():
    model, x = Images().eval(), torch.randn(2, 3, 8, 8)
    fast(model, x, backend="traced")
    assert error(model(x, scale=2.0)["logits"], 2 * model(images=x)["logits"]) < 1e-5


def test_gradients_and_train_mode_run_the_original_and_it_is_said_once(capsys):
    model, x = nn.Sequential(mlp(), nn.Dropout()).eval(), torch.randn(8, 16)
    fast(model, x, backend="traced")
    with torch.enable_grad():
        model(x).sum().backward()
    assert model[0][0].weight.grad.any()
    model[1].train()
    assert (model(x) == 0).any()
    assert capsys.readouterr().err.count("tune: ") == 1


def test_channels_last_breaks_no_view():
    class Flattening(Images):
        def forward(self, images):
            return self.features(images).view(len(images), -1)

    model, x = Flattening().eval(), torch.randn(2, 3, 8, 8)
    want = model(x)
    context = fast(model, x, channels_last=True)
    assert error(model(x), want) < 1e-5 and observed(context, lambda: model(x)).channels_last


def test_a_part_whose_forward_is_called_directly_takes_the_fast_path_and_the_model_keeps_its_classes():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = Text()

        def forward(self, features):
            assert "mask" in inspect.signature(self.encoder.forward).parameters
            return self.encoder.forward(**features)

    model, features = Wrapper().eval(), collections.UserDict(text(6))
    want = model(features)
    context = fast(model, (features,), backend="traced")
    assert error(model(features), want) < 1e-5 and observed(context, lambda: model(features)).backend == "traced"
    assert type(model.encoder) is Text


def test_the_models_own_error_reaches_the_caller():
    model = mlp().eval()
    context = fast(model, torch.randn(8, 16), backend="traced")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.randn(8, 15))
    assert observed(context, lambda: model(torch.randn(8, 16))).backend == "traced"


def test_bad_input_has_nothing_prepared_and_leaves_the_fast_path_as_it_was():
    model, batch = Text().eval(), text(6)
    model.forward = lambda tokens, mask: model.body(model.words(tokens * 0)) + model.words(tokens)[..., :4]
    context = fast(model, batch, backend="traced")
    for _ in range(10):
        with pytest.raises(IndexError):
            model(**batch | {"tokens": batch["tokens"] + 50})
    assert len(context.prepared) == 1 and observed(context, lambda: model(**batch)).backend == "traced"


def test_first_calls_with_missing_values_only_put_the_preparation_off():
    model = mlp().eval()
    context = fast(model, backend="traced")
    assert all(model(torch.full((8, 16), torch.nan)).isnan().all() for _ in range(6))
    model(torch.randn(8, 16))
    assert context.uses and context.refusals == []


@pytest.mark.filterwarnings("ignore")
def test_torchs_own_tools_see_the_plain_model():
    model, x = mlp().eval(), torch.randn(8, 16)
    want = model(x)
    fast(model, x, backend="packed")
    exported = torch.export.export(model, (x,))
    made = [exported.module(), torch.jit.script(model), torch.jit.trace(model, x), torch.fx.symbolic_trace(model)]
    made += [torch.compile(model, backend="eager", fullgraph=True), torch.vmap(model)]
    assert all(error(each(x), want) < 1e-5 for each in made) and "mkldnn" not in str(exported)


def test_a_shallow_copy_computes_with_its_own_attributes():
    model, x = nn.GRU(4, 8).eval(), torch.randn(3, 2, 4)
    context = fast(model, x, backend="traced")
    other = copy.copy(model)
    other.batch_first = True
    assert context.uses and other(x)[1].shape == (1, 3, 8)


def test_inputs_that_share_what_the_model_writes_to_see_the_write():
    model, x = Custom(lambda self, pair: self.body(pair[0].mul_(2)) + pair[1][:, :4] * 1).eval(), torch.randn(8, 16)
    plain = copy.deepcopy(model)
    fast(model, ((x.clone(), x.clone()),), backend="traced")
    ours, theirs = x.clone(), x.clone()
    assert error(model((ours, ours[:])), plain((theirs, theirs[:]))) < 1e-5


@pytest.mark.filterwarnings("ignore")
def test_what_is_patched_can_still_be_scripted_compiled_and_pickled():
    x = torch.randn(3, 2, 16)
    assert fast(mlp().eval(), x, backend="traced").uses
    assert torch.jit.script(nn.MultiheadAttention(16, 2).eval())(x, x, x)[0].shape == x.shape
    assert torch.compile(lambda x: x.data + (x.data_ptr() > 0), backend="eager")(x).equal(x + 1)
    assert pickle.loads(pickle.dumps(torch.Tensor.numpy)) is torch.Tensor.numpy


@torch.enable_grad()
def test_compiled_training_leaves_autograd_as_it_was():
    model, x = Custom(lambda self, x: (self.body(x), self.spare(x))), torch.randn(8, 16)
    model.spare = nn.Linear(16, 1)
    context = fast(model, backend="compile")
    model(x)
    loss = model(x)[0].sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert context.uses and model.spare.weight.grad is None
    (slope,) = torch.autograd.grad(model(x.requires_grad_())[0].sum(), x, create_graph=True)
    slope.square().sum().backward()


@pytest.mark.parametrize("backend", ["eager", "compile"])
def test_a_cache_that_is_marked_as_static_is_written_once_and_read_anew(backend):
    model = Custom(lambda self, pair: self.body(pair[0].add_(1)) + self.body(pair[1])).eval()
    plain, context = copy.deepcopy(model), fast(model, backend=backend, channels_last=True)
    for _ in range(3):
        pair = torch.randn(8, 16), torch.randn(8, 16)
        theirs = copy.deepcopy(pair)
        for tensor in pair:
            torch._dynamo.mark_static_address(tensor, guard=True)
        assert error(model(pair), plain(theirs)) < 1e-5 and pair[0].equal(theirs[0])
    assert context.refusals == [] and len(context.prepared) == 1


def test_a_recurrent_model_pickles_without_us():
    model, x = nn.GRU(4, 8).eval(), torch.randn(3, 2, 4)
    fast(model, x, backend="traced")
    torch.save(model, saved := io.BytesIO())
    saved.seek(0)
    assert b"tuner" not in saved.getvalue()
    assert error(torch.load(saved, weights_only=False)(x)[0], model(x)[0]) < 1e-5


@pytest.mark.parametrize("backend", CAPTURING)
def test_threads_and_inference_mode_get_their_own_answers(backend):
    model, inputs = mlp().eval(), list(torch.randn(64, 8, 16))
    wanted = [model(x) for x in inputs]
    context = fast(model, backend=backend)
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(torch.inference_mode()(model), inputs))
    assert max(map(error, got, wanted)) < 1e-5 and context.refusals == []


def test_checking_draws_no_random_numbers():
    def losses(**options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Flatten(), nn.Dropout())
        fast(model, **options)
        return [float(model(torch.randn(2, 3, 4, 4)).sum()) for _ in range(3)]

    assert losses(channels_last=True) == pytest.approx(losses(), rel=1e-4)


def test_denormals_are_flushed_in_threads_that_were_there_before():
    def in_an_old_thread():
        seen.append(denormals.is_flushing())
        started.set()
        applied.wait()
        model(torch.ones(1, 16))
        seen.append(denormals.is_flushing())

    def apply():
        # This starts its OpenMP threads, which torch's own switch would then miss.
        seen.append(denormals.is_flushing())
        fast(model, flush_denormal=True)
        seen.append(denormals.is_flushing())
        applied.set()

    model, seen, started, applied = mlp().eval(), [], threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        old = pool.submit(in_an_old_thread)
        started.wait()
        pool.submit(apply).result()
        old.result()
    assert seen == [False, False, True, True]


@pytest.mark.parametrize("options", [{"channels_last": True}, {"backend": "packed"}], ids=str)
def test_generation_with_left_padding(options):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=64, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    batch = {"input_ids": torch.randint(1, 64, (2, 6)), "attention_mask": torch.tensor([[0, 0, 0, 1, 1, 1], [1] * 6])}
    generate = partial(model.generate, **batch, max_new_tokens=6, do_sample=False, pad_token_id=0)
    want = generate()
    context = fast(model, **options)
    assert generate().equal(want) and context.uses and context.refusals == []


def test_pythons_random_numbers_are_neither_frozen_nor_used_up():
    def outputs(**options):
        random.seed(0)
        model = copy.deepcopy(plain)
        fast(model, x, **options)
        return torch.stack([model(x) for _ in range(3)])

    plain, x = Custom(lambda self, x: self.body(x) * random.random()).eval(), torch.randn(8, 16)
    assert error(outputs(backend="traced"), outputs()) < 1e-5


class Stateful(Custom):
    def __init__(self, forward):
        super().__init__(forward)
        self.recent, self.held = collections.deque(maxlen=2), types.SimpleNamespace(h=[torch.zeros(8, 4)])
        self.count, self.noise, self.step = torch.zeros(()), torch.Generator().manual_seed(0), self._step

    def _step(self, y):
        self.last = y + getattr(self, "last", 0)
        return self.last


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.recent.append(self.body(x)) or sum(self.recent),
        lambda self, x: self.held.h[0].add_(self.body(x)).clone(),
        lambda self, x: self.step(self.body(x)),
        lambda self, x: self.body(x) * self.count.add_(1),
        lambda self, x: self.body(x) + torch.randn(4, generator=self.noise),
    ],
    ids=["deque", "nested", "bound method", "tensor", "generator"],
)
def test_checking_leaves_no_mark_on_state_of_any_kind(forward, training):
    def outputs(**options):
        torch.manual_seed(0)
        model = Stateful(forward).train(training)
        fast(model, torch.zeros(8, 16), **options)
        return torch.stack([model(x) for x in torch.randn(3, 8, 16)])

    assert error(outputs(channels_last=True), outputs()) < 1e-5


def test_a_dict_that_the_model_updates_is_updated():
    def accumulate(self, batch):
        batch["h"] = self.body(batch["x"]) + batch["h"]
        return batch["h"] * 2

    model, batch = Custom(accumulate).eval(), {"x": torch.randn(8, 16), "h": torch.zeros(8, 4)}
    fast(model, backend="traced")
    assert error(2 * model(batch), model(batch)) < 1e-5


@pytest.mark.parametrize("backend", ["traced", "compile"])
def test_a_constant_output_that_the_caller_writes_to_is_fresh_at_the_next_call(backend):
    model, x = Custom(lambda self, x: (self.body(x), self.body[2].bias * 2)).eval(), torch.randn(8, 16)
    fast(model, x, backend=backend)
    model(x)[1].add_(5)
    assert model(x)[1].equal(model.body[2].bias * 2)


def test_large_integers_do_not_wrap_in_openvino():
    model, x = Custom(lambda self, x: (self.body(x[0]), x[1] + 1)).eval(), torch.randn(8, 16)
    fast(model, backend="openvino")
    assert [int(model((x, torch.tensor([n])))[1]) for n in (5, 1_700_000_000_000)] == [6, 1_700_000_000_001]


def test_an_output_of_any_rank_can_be_viewed():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(2)).eval(), torch.randn(2, 3, 8, 8)
    fast(model, x, backend="packed")
    assert model(x).view(2, -1).shape == (2, 144)


def test_an_array_attribute_is_watched():
    model, x = Custom(lambda self, x: self.body(x) * float(self.scales[0])).eval(), torch.randn(8, 16)
    model.scales = torch.ones(3).numpy()
    fast(model, x, backend="traced")
    model.scales[0] = 5
    assert error(model(x), 5 * model.body(x)) < 1e-5


@torch.enable_grad()
def test_checkpointing_and_gradient_hooks_see_only_the_real_pass():
    x, fired = torch.randn(2, 3, 8, 8), []
    plain, model, hooked = (torch.manual_seed(0) and Images() for _ in range(3))
    hooked.head.weight.register_hook(fired.append)
    for each in (model, hooked):
        fast(each, channels_last=True)
    for each in (plain, model, hooked):
        checkpoint(each, x, use_reentrant=False)["logits"].square().sum().backward()
    assert error(model.head.weight.grad, plain.head.weight.grad) < 1e-5 and len(fired) == 1


@torch.no_grad()
def test_a_write_through_a_method_that_another_library_has_replaced_is_noticed(monkeypatch):
    model, x = mlp().eval(), torch.randn(4, 16)
    fast(model, x, backend="packed")
    model(x), model(x)
    monkeypatch.setattr(torch.Tensor, "numpy", lambda tensor: torch._C.TensorBase.numpy(tensor))
    model[0].weight.detach().numpy()[0] += 5
    torch.testing.assert_close(model(x), copy.deepcopy(model)(x))


@pytest.mark.parametrize("backend", ["eager", "traced"])
def test_int8_on_a_backend_that_once_had_it_runs_the_original_and_says_so(backend, capsys):
    model, x = mlp().eval(), torch.randn(8, 16)
    want = model(x)
    fast(model, x, backend=backend, dtype="int8")
    assert model(x).equal(want) and "int8 needs the backend openvino" in capsys.readouterr().err


def test_each_model_gets_its_own_reason_with_the_users_line(capsys):
    def branching(self, x):
        return self.body(x) if x.sum() > 0 else x

    layer, model, x = nn.Linear(16, 4).eval(), Custom(branching).eval(), torch.ones(8, 16)
    context = fast(layer, backend="traced")
    guard_model(model, context)
    with torch.enable_grad():
        layer(x), layer(x)
    model(x), model(x)
    first, second = capsys.readouterr().err.splitlines()
    assert first.startswith("tune: Linear leaves") and "It was called at test_guard.py:" in first
    assert second.startswith("tune: Custom") and f"(test_guard.py:{branching.__code__.co_firstlineno + 1})" in second
