"""The backend packed gives oneDNN all three products of a linear layer in training."""

import copy

import pytest
import torch
from torch import nn

from tests.worker.support import Images, fast, mlp, observed
from tuner._runtime.backends.support.onednn_products import linear


@pytest.mark.parametrize("make", [mlp, Images], ids=["by layer", "by graph"])
def test_training_follows_the_same_path(make):
    plain = copy.deepcopy(model := make())
    optimizers = [torch.optim.SGD(each.parameters(), 0.05) for each in (model, plain)]
    context = fast(model, optimizer=optimizers[0], backend="packed")

    def step(own, optimizer, inputs):
        optimizer.zero_grad()
        outputs = own(inputs)
        (outputs["logits"] if make is Images else outputs).square().mean().backward()
        optimizer.step()

    for _ in range(4):
        inputs = torch.randn(5, 3, 8, 16)
        step(model, optimizers[0], inputs), step(plain, optimizers[1], inputs)
        with torch.no_grad():
            torch.testing.assert_close(model(inputs), plain(inputs), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)
    assert observed(context, lambda: step(model, optimizers[0], inputs)).backend == "packed" and not context.refusals


def test_no_product_is_left_to_torch():
    given = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 8), (6, 8), (6,))]
    with torch.profiler.profile() as profile:
        linear(*given).sum().backward()
    names = [event.name for event in profile.events()]
    assert names.count("mkldnn::_linear_pointwise") == 3 and not {"aten::mm", "aten::addmm"} & set(names)


USES = {
    "gradients": lambda f, x, w, b: torch.autograd.grad(f(x, w, b).relu_().sum(), (x, w, b)),
    "of a sum, whose slopes share their memory": lambda f, x, w, b: torch.autograd.grad(f(x, w).sum(), (x, w)),
    "through views": lambda f, x, w, b: torch.autograd.grad(
        f(x.mT[..., :2], w[::2, ::4], b[::2]).sin().sum(), (x, w, b)
    ),
    "of one row and one column": lambda f, x, w, b: torch.autograd.grad(f(x[0, :1], w[:1], b[:1]).sum(), (x, w, b)),
    "second ones": lambda f, x, w, b: torch.autograd.functional.hessian(lambda x: f(x, w, b).tanh().sum(), x),
    "many at once": lambda f, x, w, b: torch.autograd.functional.jacobian(lambda w: f(x, w, b), w, vectorize=True),
}


@pytest.mark.parametrize("use", USES)
def test_every_kind_of_gradient_agrees(use):
    given = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 8), (6, 8), (6,))]
    torch.testing.assert_close(USES[use](linear, *given), USES[use](nn.functional.linear, *given), rtol=1e-4, atol=1e-4)
