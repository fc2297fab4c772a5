"""A model that DistributedDataParallel holds."""

import copy

import torch
from torch import distributed, nn

from tests.worker.support import error, fast


def test_a_model_with_several_buckets_of_gradients_is_one_graph(tmp_path):
    plain = nn.Sequential(*(nn.Conv2d(256, 256, 3, padding=1) for _ in range(4)))
    model, alone, images = copy.deepcopy(plain), copy.deepcopy(plain), torch.randn(2, 256, 4, 4)
    context, without_ranks = (fast(each, channels_last=True) for each in (model, alone))
    distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        shared = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        for each in (shared, alone, plain) * 4:
            each(images).square().mean().backward()
    finally:
        distributed.destroy_process_group()
    assert context.uses == without_ranks.uses > 0 and not context.refusals
    assert error(model[0].weight.grad, plain[0].weight.grad) < 1e-3
