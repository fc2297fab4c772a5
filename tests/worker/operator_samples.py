"""Uses of each operator that a capturing backend is given, alone and among the neighbours that it is fused with."""

import math

import torch
from torch import fx
from torch.nn import functional as F

from tests.worker.conformance import Sample

LOWEST = torch.finfo(torch.float32).min
_DRAWS = torch.Generator().manual_seed(0)


def _weights(*shape):
    return torch.randn(shape, generator=_DRAWS) / math.sqrt(math.prod(shape[1:]))


MATRIX, PROJECTIONS, BIAS, GAIN = _weights(16, 16), _weights(48, 16), _weights(16), _weights(16)
SHIFT, SCALE, MEAN, VARIANCE, SLOPES = _weights(8), _weights(8), _weights(8), _weights(8).abs(), _weights(8)
KERNEL, DEPTHWISE, GROUPED, POINT = (
    _weights(8, 8, 3, 3),
    _weights(8, 1, 3, 3),
    _weights(8, 4, 2, 3),
    _weights(8, 8, 1, 1),
)
KERNEL_1D, KERNEL_3D, LONG_GAIN = _weights(8, 8, 4), _weights(8, 8, 2, 3, 3), _weights(500)
EPSILON, LONG_BIAS = torch.tensor(1e-12), _weights(500)
# For the first six, the ratio's rounding decides which element is nearest.
RESIZED = [(26, 22), (14, 46), (2, 82), (6, 74), (28, 92), (52, 44), (500, 7), (1, 3), (33, 129), (17, 16)]
LSTM = [_weights(64, 16), _weights(64, 16), _weights(64), _weights(64)]
GRU = [_weights(48, 16), _weights(48, 16), _weights(48), _weights(48)]


def exact(**functions):
    return {name: Sample(function, "exact") for name, function in functions.items()}


def each(cancelling=None, **functions):
    return {name: Sample(function, "each", cancelling) for name, function in functions.items()}


def sums(cancelling=None, **functions):
    return {name: Sample(function, "sum", cancelling) for name, function in functions.items()}


def call(function, *args, **kwargs):
    """Keeps a call whole that tracing would run, or follow into."""
    found = []
    fx.node.map_aggregate((args, kwargs), found.append)
    tracer = next(each.tracer for each in found if isinstance(each, fx.Proxy))
    return tracer.create_proxy("call_function", function, args, kwargs)


def written(x, write):
    own = x * 2
    write(own)
    return own + 0.5


def _one(*inputs):
    return 1


MOVES = exact(
    view=lambda rows: rows.view(rows.size(0), -1),
    reshape=lambda rows: rows.transpose(0, 1).reshape(-1, rows.size(2)),
    view_as=lambda rows, more: rows.flatten().view_as(more) + more.flatten(1).reshape_as(rows),
    unflatten=lambda tokens: tokens.unflatten(-1, (2, -1)),
    permute=lambda image: image.permute(0, -1, 1, 2).contiguous(),
    movedim=lambda image: image.movedim(1, -1),
    t=lambda long: long.t() + long.T,
    swapaxes=lambda image: image.swapaxes(1, -1),
    squeeze=lambda tokens: tokens.unsqueeze(-2).squeeze(2).squeeze(-1),
    squeeze_several=lambda tokens: tokens[:, None, :, None].squeeze((1, 3)),
    squeeze_all=lambda long: long[:1].squeeze(),
    squeeze_free=lambda rows: rows.squeeze(1),
    expand=lambda rows: rows[:, None].expand(-1, 3, -1, -1),
    expand_as=lambda rows, more: rows[:, :1].expand_as(more),
    broadcast_to=lambda long: long.broadcast_to(2, long.size(0), 500),
    select=lambda rows: rows[:, -1] + rows[:, 2],
    slices=lambda rows: rows[:, 1:-1, -5::2],
    slice_past_the_end=lambda tokens: tokens[..., -40:40:3],
    narrow=lambda rows: rows.narrow(-1, 1, 3) + rows.narrow(2, -4, 3),
    narrow_to_the_end=lambda rows: rows.narrow(2, -3, 3),
    alias=lambda rows: rows[...].detach().clone(),
    split=lambda tokens: tokens.split(5, -1)[3],
    split_sizes=lambda tokens: tokens.split([3, 9, 4], 2)[1],
    chunk=lambda tokens: tokens.chunk(3, -1)[2],
    chunk_fewer=lambda tokens: tokens.chunk(7, -1)[5],
    unbind=lambda image: image.unbind(1)[5],
    cat=lambda rows, more: torch.cat([rows, more[:, :2], rows], -2),
    cat_nothing=lambda rows: torch.cat([rows[:, :0], rows, rows[:, 3:2]], 1),
    cat_flags=lambda x, flags: torch.cat([flags, x]),
    concat=lambda rows, more: torch.concat([rows, more], 1),
    stack=lambda rows, more: torch.stack([rows, more], -1),
    repeat=lambda rows: rows.repeat(2, 1, 2, 3),
    tile=lambda rows: rows.tile(2, 1),
    repeat_interleave=lambda image: image.repeat_interleave(3, 1),
    roll=lambda image: image.roll((-3, 2), (2, 3)),
    roll_last=lambda tokens: tokens.roll(3, -1),
    roll_far=lambda rows: rows.roll((37, -45), (1, 2)),
    roll_flat=lambda rows: rows.roll(5),
    flip=lambda rows: rows.flip(0, -1),
    tril=lambda rows: rows.tril(-2) + rows.tril(),
    triu=lambda rows: rows.triu(1) + rows.triu(-3),
    pixel_shuffle=lambda image: F.pixel_shuffle(image, 2),
    pixel_unshuffle=lambda image: F.pixel_unshuffle(image[:, :, :6, :4], 2),
    channel_shuffle=lambda image: F.channel_shuffle(image, 2),
    patches=lambda image: F.unfold(image, (2, 3), dilation=(2, 1), padding=(1, 0), stride=(1, 2)),
    pad=lambda image: F.pad(image, (1, 2, 0, 3), value=-1.5),
    pad_channels=lambda image: F.pad(image, (0, 0, 0, 0, 1, 2)),
    pad_negative=lambda image: F.pad(image, (-1, 2, 1, -2)),
    pad_reflect=lambda image: F.pad(image, (1, 3, 2, 0), "reflect"),
    pad_reflect_1d=lambda signal: F.pad(signal, (3, 1), "reflect"),
    pad_reflect_negative=lambda image: F.pad(image, (-1, 3, 2, -2), "reflect"),
    pad_replicate=lambda image: F.pad(image, (1, 3, 2, 0), "replicate"),
    pad_replicate_negative=lambda image: F.pad(image, (-1, 3, 2, -2), "replicate"),
    pad_circular=lambda image: F.pad(image, (1, 3, 2, 0), "circular"),
    dropout=lambda image: F.dropout2d(F.dropout(image, 0.5, False), 0.5, False) * 2,
    embedding=lambda ids: F.embedding(ids, MATRIX, padding_idx=3),
    like=lambda rows: torch.zeros_like(rows) + torch.ones_like(rows) + torch.full_like(rows, 2.5) + rows,
    new=lambda rows: rows.new_zeros(rows.shape) + rows.new_ones(rows.size(2)) + rows.new_full((1,), 2.5),
    made=lambda rows: call(torch.zeros, rows.shape) + call(torch.ones, rows.shape) + call(torch.full, rows.shape, 3.0),
    write_slice=lambda rows, more: written(rows, lambda own: own[:, 1:5:2].copy_(more[:, :2])),
    write_row=lambda rows: written(rows, lambda own: own[:, -1].mul_(4)),
    write_transposed=lambda rows: written(rows, lambda own: own.transpose(1, 2)[:, :2].add_(1)),
    fill=lambda rows: written(rows, lambda own: (own[:, 0].fill_(3), own[..., 2:].zero_())),
    to_flags=lambda x: x.bool(),
    to_numbers=lambda flags: flags.float() + flags.to(torch.float32),
    constant=lambda rows: rows * call(torch.tensor, 2.0, dtype=rows.dtype),
    ramp=lambda rows: call(torch.arange, rows.size(2), dtype=torch.float32) * rows,
    ramp_from=lambda rows: call(torch.arange, 2, rows.size(2) + 2, dtype=torch.float32) * rows,
    made_flags=lambda rows: (
        call(torch.ones, rows.shape, dtype=torch.bool) ^ call(torch.zeros, rows.shape, dtype=torch.bool)
    ),
    made_as=lambda rows, padding: (
        call(torch.full, rows.shape, LOWEST, dtype=torch.float32).triu(1)
        + padding.new_zeros(1, dtype=torch.float32)
        + padding.new_ones(1, dtype=torch.float32)
        + torch.ones_like(padding, dtype=torch.float32)[..., None]
    ),
    defaults=lambda image: torch.stack([image.flatten(1, 2).roll(1, 0).triu()] * 2).unbind()[1],
    pad_to_a_multiple=lambda signal: F.pad(signal, (0, -signal.size(2) % 4)),
    half_of_a_size=lambda signal: signal[..., : (signal.size(2) + 1) // 2],
    negative_half_of_a_size=lambda signal: signal[..., -signal.size(2) // 2 :],
    flags_moved=lambda flags: torch.cat([flags.transpose(0, 1).flip(0).repeat(1, 2, 1)[1:]] * 2, 1).flatten(1),
    flags_viewed=lambda flags: (
        flags[:, None, -1].expand(-1, 2, -1).permute(1, 0, 2).contiguous().view(2, -1, 1).squeeze(2)
    ),
    flags_reshaped=lambda flags, others: torch.stack([flags[...], others[:1].expand_as(flags).clone()]).reshape(-1, 4),
    first_dimension=lambda long: torch.cat([long.t().chunk(3)[1], long.t().split(200)[2]]).repeat_interleave(2),
    flags_triangle=lambda flags: flags.tril() ^ flags.triu(2),
    type_as=lambda x, flags: flags.type_as(x) + x.to("cpu") + flags.to(device="cpu").to(x) + x.to("cpu", torch.float32),
)

ELEMENTS = (
    exact(
        add=lambda x, y: x + y,
        sub=lambda x, y: x - y,
        rsub=lambda x: 1 - x,
        mul=lambda x, y: x * y,
        mul_near_one=lambda x: x * 1.000001,
        div_near_one=lambda flags: flags.float() / 1.000001 > 0.9999999,
        mul_flags=lambda x, flags: x * flags + flags,
        mul_of_flags=lambda flags, others: flags * others,
        scale_flags=lambda flags: flags * 2.5,
        neg=lambda x: -x,
        abs=lambda x: x.abs(),
        sign=lambda x: x.sign(),
        floor=lambda x: x.floor(),
        ceil=lambda x: x.ceil(),
        trunc=lambda x: x.trunc(),
        round=lambda x: x.round(),
        relu=lambda x: x.relu(),
        relu_in_place=lambda x: F.relu(x * 2, inplace=True),
        relu6=lambda x: F.relu6(x),
        hardtanh=lambda x: F.hardtanh(x, -0.5, 2.0),
        clamp=lambda x: x.clamp(-1, 2.5) + x.clamp(min=1e-12) + x.clip(max=3),
        clamp_tiny=lambda x: x.clamp(min=1e-12),
        clamp_crossed=lambda x: x.clamp(2, 1),
        clamp_tensors=lambda x, y: x.clamp(y, y.abs()),
        clamp_min=lambda x: x.clamp_min(0.1).clamp_max(7),
        maximum=lambda x, y: torch.maximum(x, y) - torch.minimum(x, y),
        max_of_two=lambda x, y: torch.max(x, y) - torch.min(x, y),
        where=lambda x, y, flags: torch.where(flags, x, y),
        where_numbers=lambda x, flags: (
            torch.where(flags, x, 0.5) + torch.where(flags, 1.0, x) + torch.where(flags, 2.0, 3.0)
        ),
        masked_fill=lambda x, flags: x.masked_fill(flags, LOWEST),
        masked_fill_infinity=lambda x, flags: x.masked_fill(flags, -math.inf),
        eq=lambda x, y: (x == y) | (x == 0.1),
        ne=lambda x, y: (x != y) & (x != 0),
        lt=lambda x, y: (x < y) ^ (x < 0.1),
        le=lambda x, y: (x <= y) ^ (x <= 0.1),
        gt=lambda x, y: (x > y) ^ (x > 0.1),
        ge=lambda x, y: (x >= y) ^ (x >= 0.1),
        eq_flags=lambda flags, others: (flags == others) ^ (flags == 0),
        invert=lambda flags: ~flags,
        logical=lambda flags, others: flags.logical_and(others).logical_or(flags.logical_not()),
        logical_numbers=lambda x, y: x.logical_and(y),
        isnan=lambda x: x.isnan(),
    )
    | each(
        add_tiny=lambda x: x + 1e-12,
        add_tiny_tensor=lambda x: EPSILON + x,
        sub_tiny=lambda x: x - 1e-9,
        add_to_scalar=lambda x: x.abs().min() + 1e-12,
        div=lambda x, y: x / y,
        div_by_a_size=lambda x: x / x.size(1),
        div_number=lambda x: x / 3,
        reciprocal=lambda x: 2 / x,
        square=lambda x: x.square() + x**2,
        cube=lambda x: x**3,
        pow_inverse=lambda x: x**-2,
        pow_zero=lambda x: x**0,
        pow_root=lambda x: x**0.5,
        pow_inverse_root=lambda x: x**-0.5,
        pow_fraction=lambda x: x**1.7,
        pow_tensors=lambda x, y: x ** y.clamp(-3, 3),
        pow_of_number=lambda x: 2 ** x.clamp(max=100),
        sqrt=lambda x: x.sqrt(),
        rsqrt=lambda x: x.rsqrt(),
        exp=lambda x: x.exp(),
        expm1=lambda x: x.expm1(),
        log=lambda x: x.log(),
        log2=lambda x: x.log2(),
        log10=lambda x: x.log10(),
        log1p=lambda x: x.log1p(),
        sin=lambda x: x.sin(),
        cos=lambda x: x.cos(),
        tan=lambda x: x.tan(),
        atan=lambda x: x.atan(),
        tanh=lambda x: x.tanh(),
        erf=lambda x: x.erf(),
        sigmoid=lambda x: x.sigmoid(),
        sigmoid_in_place=lambda x: (x * 2).sigmoid_(),
        silu=lambda x: F.silu(x),
        silu_in_place=lambda x: F.silu(x * 2, inplace=True),
        silu_by_hand=lambda x: x * x.sigmoid(),
        quick_gelu=lambda x: x * (1.702 * x).sigmoid(),
        glu=lambda x: F.glu(x.clamp(-80.0, 80.0)),
        softplus=lambda x: F.softplus(x),
        softplus_steep=lambda x: F.softplus(x, 3, 2),
        softplus_by_hand=lambda x: (x.clamp(max=50).exp() + 1).log().clamp(min=1),
        logsigmoid=lambda x: F.logsigmoid(x),
        mish=lambda x: F.mish(x),
        elu=lambda x: F.elu(x, 0.7),
        elu_in_place=lambda x: F.elu(x * 2, inplace=True),
        selu=lambda x: F.selu(x),
        celu=lambda x: F.celu(x, 2.0),
        leaky_relu_default=lambda x: F.leaky_relu(x),
        leaky_relu_negative=lambda x: F.leaky_relu(x, -1.0),
        prelu_single=lambda x: F.prelu(x, SLOPES[:1]),
        exp_of_masked=lambda x, flags: x.masked_fill(flags, -math.inf).clamp(max=5.0).exp(),
        sigmoid_of_masked=lambda x, flags: x.masked_fill(flags, -math.inf).sigmoid(),
        leaky_relu=lambda x: F.leaky_relu(x, 0.1),
        leaky_relu_steep=lambda x: F.leaky_relu(x, 3.0),
        prelu=lambda image: F.prelu(image, SLOPES),
        prelu_square=lambda signal: F.prelu(signal[..., :8], SLOPES),
        softsign=lambda x: F.softsign(x),
    )
    | each(
        # torch adds 1 to an erf, or 3 to its input.
        lambda x: x.abs().where(x.abs() < 10, 0),
        gelu=lambda x: F.gelu(x),
        gelu_tanh=lambda x: F.gelu(x, approximate="tanh"),
        gelu_by_hand=lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0))),
        gelu_tanh_by_hand=lambda x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3.0)))),
        nearly_gelu=lambda x: x * 0.5 * (1.0 + torch.erf(x / 1.41)),
        nearly_gelu_tanh=lambda x: 0.5 * x * (1.0 + torch.tanh(0.8 * (x + 0.044 * x.pow(3.0)))),
        hardswish=lambda x: F.hardswish(x),
        hardsigmoid=lambda x: F.hardsigmoid(x),
        hardswish_by_hand=lambda x: x * F.relu6(x + 3) / 6,
    )
    | sums(
        add_then_sub=lambda x: (x + 1e4) - 1e4,
        add_alpha=lambda rows, more: torch.add(rows, more, alpha=0.3),
        add_number_alpha=lambda rows: torch.add(rows, 2, alpha=0.3),
        sub_alpha=lambda rows, more: torch.sub(rows, more, alpha=3),
        rsub_alpha=lambda rows: torch.rsub(rows, 2, alpha=3),
        addcmul=lambda rows, more: torch.addcmul(rows, rows, more, value=0.5),
        lerp=lambda rows, more: torch.lerp(rows, more, 0.3),
    )
)


def _layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


REDUCTIONS = (
    exact(
        amax=lambda rows: rows.amax((0, -1)),
        amax_kept=lambda rows: rows.amax(1, keepdim=True),
        any_kept=lambda flags: flags.any(1, keepdim=True),
        amin=lambda rows: rows.amin(1, keepdim=True),
        max_of_all=lambda rows: rows.max() - rows.min(),
        any=lambda flags: flags.any(-1),
        all=lambda flags: flags.all(-1, keepdim=True),
        any_of_all=lambda flags: flags.any() ^ flags.all(),
        any_number=lambda rows: rows.any(-1),
    )
    | sums(
        sum=lambda rows: rows.sum(-1),
        sum_several=lambda image: image.sum((0, 2), keepdim=True),
        sum_of_all=lambda rows: rows.sum(),
        sum_no_dims=lambda rows: rows.sum(()),
        sum_flags=lambda flags: flags.sum(1, dtype=torch.float32),
        mean=lambda image: image.mean((2, 3)),
        mean_middle=lambda rows: rows.mean(1, keepdim=True),
        mean_of_all=lambda rows: rows.mean(),
        cumsum=lambda rows: rows.cumsum(1) + rows.cumsum(-1),
        cumsum_flags=lambda flags: flags.cumsum(1, dtype=torch.float32),
        var=lambda long: long.var(-1),
        var_biased=lambda rows: rows.var((1, 2), unbiased=False, keepdim=True),
        var_corrected=lambda rows: rows.var(1, correction=2),
        std_of_all=lambda rows: rows.std(unbiased=False) + rows.var(False),
        std_plain=lambda rows: rows.std(correction=1) + rows.var(correction=0),
        std_kept=lambda rows: rows.std(1, False, True),
        var_kept=lambda rows: rows.var(-1, correction=0, keepdim=True),
        var_of_all=lambda rows: rows.var(),
        std=lambda long: long.std(-1),
        std_biased=lambda rows: rows.std(1, correction=0, keepdim=True),
        norm=lambda rows: rows.norm(dim=-1),
        norm_of_all=lambda rows: rows.norm(),
        norm_1=lambda rows: torch.linalg.vector_norm(rows, 1, (1, 2), keepdim=True),
        norm_3=lambda rows: torch.linalg.vector_norm(rows, 3, 1),
        norm_0=lambda rows: torch.linalg.vector_norm(rows, 0, 1),
        norm_inf=lambda rows: torch.linalg.vector_norm(rows, math.inf, 1),
        linalg_norm=lambda rows: torch.linalg.norm(rows, dim=-1, keepdim=True),
        normalize=lambda rows: F.normalize(rows, dim=-1),
        normalize_channels=lambda image: F.normalize(image),
        normalize_by_hand=lambda rows: rows / (rows.pow(2).sum(-1, keepdim=True) + 1e-6).sqrt(),
        softmax=lambda rows: rows.softmax(-1),
        softmax_middle=lambda image: F.softmax(image, 1, dtype=torch.float32),
        batch_norm=lambda image: F.batch_norm(image, MEAN, VARIANCE, SCALE, SHIFT),
        batch_norm_rows=lambda signal: F.batch_norm(signal[..., 0], MEAN, VARIANCE, SCALE, SHIFT),
        batch_norm_plain=lambda signal: F.batch_norm(signal, MEAN, VARIANCE, eps=1e-3),
        rms_norm=lambda tokens: F.rms_norm(tokens, (16,), GAIN, 1e-6),
        rms_norm_default=lambda tokens: F.rms_norm(tokens, (16,)),
        rms_norm_by_hand=lambda tokens: GAIN * (tokens * torch.rsqrt(tokens.pow(2).mean(-1, keepdim=True) + 1e-6)),
        rms_norm_middle=lambda signal: signal * torch.rsqrt(signal.pow(2).mean(1, keepdim=True) + 1e-6) * 2,
        layer_norm_by_hand=lambda long: _layer_norm(long) * LONG_GAIN + 1,
        softmax_of_sum=lambda rows, more: (rows.clamp(-50.0, 50.0) / 3 + more.clamp(-9.0, 9.0)).softmax(-1),
        log_of_softmax=lambda rows: rows.clamp(-30, 30).softmax(-1).log(),
    )
    | sums(
        # These subtract from one another numbers of about 1.
        _one,
        log_softmax=lambda rows: rows.log_softmax(-1),
        log_softmax_masked=lambda rows, padding: rows.masked_fill(~padding[..., None], -math.inf).log_softmax(1),
        logsumexp_masked=lambda rows, padding: (rows - 200).masked_fill(~padding[..., None], -math.inf).logsumexp(1),
        log_softmax_middle=lambda rows: rows.log_softmax(1),
        logsumexp=lambda rows: rows.logsumexp(-1) + rows.logsumexp(1, keepdim=True).mean(2),
        layer_norm=lambda long: F.layer_norm(long, (500,)),
        layer_norm_affine=lambda tokens: F.layer_norm(tokens, (16,), GAIN, BIAS, 1e-12),
        layer_norm_of_conv=lambda image: F.layer_norm(
            call(torch.conv2d, image, POINT).permute(0, 2, 3, 1), (8,), SCALE, SHIFT
        ),
        layer_norm_several=lambda steps: F.layer_norm(steps + 100, (5, 16)),
        layer_norm_of_sum=lambda long: F.layer_norm(long[None] + long[None].relu(), (500,), LONG_GAIN, LONG_BIAS),
        group_norm=lambda image: F.group_norm(image, 2, SCALE, SHIFT),
        group_norm_plain=lambda signal: F.group_norm(signal, 8),
        group_norm_silu=lambda image: F.silu(F.group_norm(image, 4, SCALE, SHIFT, 1e-6)),
        instance_norm=lambda image: F.instance_norm(image, weight=SCALE, bias=SHIFT),
        instance_norm_plain=lambda signal: F.instance_norm(signal),
    )
)


def _farthest(image, *others):
    """An interpolation's weights come from a difference of two coordinates."""
    return max(image.shape) * image.abs().max()


IMAGES = (
    exact(
        max_pool=lambda image: F.max_pool2d(image, 3, 2, 1),
        max_pool_plain=lambda image: F.max_pool2d(image, 2),
        max_pool_dilated=lambda image: F.max_pool2d(image, (2, 3), 1, (1, 0), 2),
        max_pool_ceil=lambda image: F.max_pool2d(image, 3, 2, ceil_mode=True),
        max_pool_ceil_padded=lambda image: F.max_pool2d(image, 2, 2, 1, ceil_mode=True),
        max_pool_ceil_sparse=lambda image: F.max_pool2d(image, 1, 3, ceil_mode=True),
        max_pool_ceil_dilated=lambda image: F.max_pool2d(image, 2, (3, 2), 1, (1, 2), ceil_mode=True),
        max_pool_1d=lambda tokens: F.max_pool1d(tokens, 3, 2, 1),
        max_pool_1d_ceil=lambda tokens: F.max_pool1d(tokens, 2, dilation=2, ceil_mode=True),
        max_pool_3d=lambda volume: F.max_pool3d(volume, (1, 3, 2), 2, (0, 1, 1)),
        adaptive_max_pool=lambda image: F.adaptive_max_pool2d(image, 1),
        nearest_doubled=lambda image: F.interpolate(image, scale_factor=2),
        nearest_factors=lambda image: F.interpolate(image, scale_factor=(4, 8)),
        nearest_halved=lambda image: F.interpolate(image, scale_factor=0.5),
        nearest_sized=lambda picture: F.interpolate(picture, (46, 22)),
        nearest_even=lambda picture: F.interpolate(picture, (28, 104)),
        nearest_1d=lambda long: torch.cat([F.interpolate(long[:, None, :old], new) for old, new in RESIZED], 2),
        nearest_3d=lambda picture: F.interpolate(picture[:, None], (3, 46, 22)),
    )
    | sums(
        avg_pool=lambda image: F.avg_pool2d(image, 2),
        avg_pool_padded=lambda image: F.avg_pool2d(image, 3, 2, 1),
        avg_pool_inside=lambda image: F.avg_pool2d(image, 3, 2, 1, count_include_pad=False),
        avg_pool_ceil_inside=lambda image: F.avg_pool2d(image, 2, 2, ceil_mode=True, count_include_pad=False),
        avg_pool_ceil_plain=lambda image: F.avg_pool2d(image, 3, 2, ceil_mode=True),
        avg_pool_ceil_padded=lambda image: F.avg_pool2d(image, 2, 2, 1, True, False),
        avg_pool_ceil_sparse=lambda image: F.avg_pool2d(image, 1, 3, ceil_mode=True),
        avg_pool_1d_inside=lambda signal: F.avg_pool1d(signal, 3, 2, 1, count_include_pad=False),
        avg_pool_1d=lambda signal: F.avg_pool1d(signal, 3, 2, 1),
        avg_pool_3d=lambda volume: F.avg_pool3d(volume, (2, 3, 2), 2),
        avg_pool_of_padded=lambda image: F.avg_pool2d(F.pad(image, (1, 1, 1, 1)), 3, 2, 1, count_include_pad=False),
        max_pool_of_padded=lambda image: F.max_pool2d(F.pad(image, (0, 1, 0, 1)), 3, 2),
        adaptive_avg_pool=lambda image: F.adaptive_avg_pool2d(image, 1),
        adaptive_avg_pool_1d=lambda signal: F.adaptive_avg_pool1d(signal, 1),
        adaptive_avg_pool_3d=lambda volume: F.adaptive_avg_pool3d(volume, 1),
        adaptive_avg_pool_even=lambda image: F.adaptive_avg_pool2d(image[:, :, :6, :8], (3, 2)),
        adaptive_avg_pool_uneven=lambda image: F.adaptive_avg_pool2d(image, (3, 7)),
    )
    | sums(
        _farthest,
        bilinear=lambda image, large: F.interpolate(image, large.shape[2:], mode="bilinear"),
        bilinear_corners=lambda image, large: F.interpolate(
            image, large.shape[2:], mode="bilinear", align_corners=True
        ),
        bilinear_doubled=lambda image: F.interpolate(image, scale_factor=2, mode="bilinear"),
        bilinear_corners_doubled=lambda image: F.interpolate(
            image, scale_factor=2, mode="bilinear", align_corners=True
        ),
        bilinear_halved=lambda image: F.interpolate(image, scale_factor=0.5, mode="bilinear"),
        linear_1d=lambda signal: F.interpolate(signal, 22, mode="linear"),
        trilinear=lambda volume: F.interpolate(volume, scale_factor=2, mode="trilinear"),
        bicubic_halved=lambda image: F.interpolate(image, scale_factor=0.5, mode="bicubic"),
        linear_1d_corners=lambda signal: F.interpolate(signal, scale_factor=4, mode="linear", align_corners=True),
        bilinear_corners_halved=lambda image: F.interpolate(
            image, scale_factor=0.5, mode="bilinear", align_corners=True
        ),
        bicubic=lambda image, large: F.interpolate(image, large.shape[2:], mode="bicubic"),
        bicubic_corners=lambda image: F.interpolate(image, scale_factor=2, mode="bicubic", align_corners=True),
    )
)


def _conv(image):
    return call(torch.conv2d, image, KERNEL, SHIFT, 1, 1)


def _linear(tokens):
    return F.linear(tokens, MATRIX, BIAS)


LAYERS = sums(
    linear=lambda tokens: _linear(tokens),
    linear_plain=lambda tokens: F.linear(tokens, PROJECTIONS),
    linear_vector=lambda tokens: F.linear(tokens, GAIN),
    linear_relu=lambda tokens: _linear(tokens).relu(),
    linear_sigmoid=lambda text: (_linear(text) * 5).sigmoid(),
    linear_tanh=lambda tokens: F.linear(tokens, MATRIX).tanh(),
    matmul=lambda query, key: query @ key.transpose(-1, -2),
    matmul_broadcast=lambda tokens: tokens @ MATRIX + (tokens @ GAIN)[..., None],
    matmul_scaled=lambda tokens: (tokens * 0.3) @ MATRIX / 7,
    mm=lambda long: long.mm(long.t()),
    bmm=lambda rows, more: rows.bmm(more.transpose(1, 2)),
    addmm=lambda tokens: torch.addmm(BIAS, tokens.flatten(0, 1), MATRIX),
    addmm_scaled=lambda tokens: torch.addmm(BIAS, tokens.flatten(0, 1), MATRIX, beta=0.5, alpha=3),
    baddbmm=lambda rows, more: torch.baddbmm(rows[..., :1], rows, more.transpose(1, 2), beta=0.5, alpha=3),
    baddbmm_alone=lambda rows, more: torch.baddbmm(rows[..., :1], rows, more.transpose(1, 2), beta=0, alpha=3),
    einsum=lambda query, key: torch.einsum("bhqd,bhkd->bhqk", query, key),
    einsum_ellipsis=lambda tokens: torch.einsum("...i, ji -> ...j", tokens, MATRIX),
    einsum_implicit=lambda long: torch.einsum("cb,ab", long, long[:1]),
    einsum_broadcast=lambda rows, more: torch.einsum("bij,bij->bi", rows, more[:, :, :1]),
    einsum_three=lambda tokens: torch.einsum("bti,ij,btj->bt", tokens, MATRIX, tokens),
    einsum_diagonal=lambda tokens: torch.einsum("bti,ii->bt", tokens, MATRIX),
    outer=lambda long: torch.outer(long[0], GAIN),
    conv=lambda image: _conv(image),
    conv_strided=lambda image: call(torch.conv2d, image, GROUPED, None, (2, 3), (0, 2), (2, 1), 2),
    conv_depthwise=lambda image: call(torch.conv2d, image, DEPTHWISE, SHIFT, 2, 1, 1, 8),
    conv_point=lambda image: call(torch.conv2d, image, POINT, None, 2, 1),
    conv_same=lambda image: call(torch.conv2d, image, GROUPED, SHIFT, 1, "same", (1, 2), 2),
    conv_valid=lambda image: call(torch.conv2d, image, KERNEL, None, 1, "valid"),
    conv_of_padded=lambda image: _conv(F.pad(image, (0, 1, 2, 0), value=1.0)) + _conv(F.pad(image, (0, 1, 2, 0))),
    conv_of_cropped=lambda image: _conv(F.pad(image, (-1, 1, 2, -1))),
    conv_of_scaled=lambda image: _conv(image * 3 + 1),
    conv_1d_depthwise=lambda signal: call(torch.conv1d, signal, KERNEL_1D[:, :1], None, 1, 3, 1, 8),
    conv_1d_same=lambda signal: call(torch.conv1d, signal, KERNEL_1D[:, :4], SHIFT, 1, "same", 3, 2),
    conv_1d=lambda signal: call(torch.conv1d, signal, KERNEL_1D, SHIFT, 2, 3, 2),
    conv_3d=lambda volume: call(torch.conv3d, volume, KERNEL_3D[:, :4], SHIFT, (1, 2, 2), 1, (2, 1, 1), 2),
    conv_transposed=lambda image: call(torch.conv_transpose2d, image, KERNEL, SHIFT, 2, 1, 1),
    conv_transposed_grouped=lambda image: call(torch.conv_transpose2d, image, GROUPED, None, (3, 2), 0, (2, 0), 2, 2),
    conv_transposed_1d=lambda signal: call(torch.conv_transpose1d, signal, KERNEL_1D, SHIFT, 2, 1, 1),
    conv_transposed_3d=lambda volume: call(torch.conv_transpose3d, volume, KERNEL_3D, SHIFT, 2, 1, 1),
    conv_tied=lambda image: call(torch.conv_transpose2d, _conv(image), KERNEL, None, 1, 1),
    conv_transposed_alone=lambda image: call(torch.conv_transpose2d, image, KERNEL_1D[..., None], SHIFT, 2, (1, 0), 1),
    conv_norm_relu=lambda image: (F.batch_norm(_conv(image), MEAN, VARIANCE, SCALE, SHIFT) + image).relu(),
    conv_silu=lambda image: F.silu(_conv(image)),
    conv_sigmoid=lambda image: _conv(image).sigmoid(),
    conv_tanh=lambda image: call(torch.conv2d, image, KERNEL).tanh(),
    conv_elu=lambda image: F.elu(call(torch.conv2d, image, KERNEL)),
    conv_mish=lambda image: F.mish(_conv(image)),
    conv_selu=lambda image: F.selu(call(torch.conv2d, image, KERNEL)),
    conv_softplus=lambda image: F.softplus(_conv(image)),
    conv_prelu=lambda image: F.prelu(_conv(image), SLOPES),
    conv_clamp=lambda image: _conv(image).clamp(-0.5, 2.0),
    linear_silu=lambda tokens: F.silu(_linear(tokens)),
    linear_add=lambda tokens: torch.add(tokens, _linear(tokens), alpha=0.3),
    conv_leaky=lambda image: F.leaky_relu(_conv(image), 0.1),
    conv_relu6=lambda image: F.relu6(_conv(image)),
    conv_add_alpha=lambda image: torch.add(_conv(image), image, alpha=3).relu(),
    conv_pools=lambda image: F.avg_pool2d(F.max_pool2d(_conv(image), 3, 2, 1), 3, 2, 1),
    conv_mean=lambda image: F.adaptive_avg_pool2d(_conv(image), 1),
) | sums(
    # Activations that add 1 to a function of numbers up to 10.
    lambda *inputs: 10,
    linear_gelu=lambda tokens: F.gelu(_linear(tokens)),
    conv_gelu_tanh=lambda image: F.gelu(_conv(image), approximate="tanh"),
    conv_hardswish=lambda image: F.hardswish(_conv(image)),
)


def _attend(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def _additive(seen, like, low):
    return torch.zeros_like(seen, dtype=torch.float32).masked_fill(~seen, low).type_as(like)


def _heads(text, **options):
    x = text.transpose(0, 1)
    weights = PROJECTIONS, None, None, None, False, 0.0, MATRIX, BIAS, False
    return call(F.multi_head_attention_forward, x, x, x, 16, 4, *weights, **options)


def _state(steps, layers=1):
    return steps.new_zeros(layers, steps.size(0), 16)


ATTENTION = sums(
    attention=lambda query, key, value: _attend(query, key, value),
    attention_scaled=lambda query, key, value: _attend(query, key, value, scale=0.7),
    attention_causal=lambda query, key, value: _attend(query, key, value, is_causal=True),
    attention_masked=lambda query, key, value, seen: _attend(query, key, value, seen),
    attention_key_mask=lambda query, key, value, seen: _attend(query, key, value, ~seen[:, :, :1]),
    attention_flat_mask=lambda query, key, value, seen: _attend(query, key, value, seen[0, 0], scale=1.0),
    attention_infinite=lambda query, key, value, seen: _attend(query, key, value, _additive(seen, key, -math.inf)),
    attention_lowest=lambda query, key, value, seen: _attend(query, key, value, _additive(seen, key, LOWEST)),
    attention_biased=lambda query, key, value, rows: _attend(query, key, value, rows[:, None].clamp(-50, 50)),
    attention_grouped=lambda query, key, value: _attend(query, key[:, :2], value[:, :2], enable_gqa=True),
    attention_grouped_causal=lambda query, key, value: _attend(
        query, key[:, :2], value[:, :2, :, :8], is_causal=True, scale=0.3, enable_gqa=True
    ),
    attention_shared=lambda query, key, value: _attend(query, key[:, :1], value[:, :1]),
    attention_3d=lambda query, key, value: _attend(query[:, 0], key[:, 0], value[:, 0, :, :5]),
    attention_by_hand=lambda query, key, value: (query @ key.transpose(2, 3) / 4).softmax(-1) @ value,
    attention_by_hand_lowest=lambda query, key, value, seen: (
        (query @ key.transpose(2, 3) * 0.25 + _additive(seen, key, LOWEST)).softmax(-1) @ value
    ),
    attention_by_hand_filled=lambda query, key, value, seen: (
        (query @ key.transpose(2, 3)).masked_fill(~seen, -1e9).softmax(-1) @ value
    ),
    attention_by_hand_infinite=lambda query, key, value, seen: (
        (query @ key.transpose(2, 3)).masked_fill(~seen, -math.inf).softmax(-1) @ value
    ),
    heads=lambda text, padding: _heads(text, key_padding_mask=~padding, need_weights=False)[0],
    heads_weights=lambda text, padding: _heads(text, key_padding_mask=~padding)[1],
) | sums(
    # A gate is a sum around a half.
    _one,
    lstm=lambda steps: call(torch.lstm, steps, [_state(steps)] * 2, LSTM, True, 1, 0.0, False, False, True)[0],
    lstm_deep=lambda steps: call(
        torch.lstm, steps.transpose(0, 1), [_state(steps, 2)] * 2, LSTM * 2, True, 2, 0.1, False, False, False
    )[2],
    lstm_both_ways=lambda steps: call(
        torch.lstm, steps, [_state(steps, 2) + 0.5] * 2, LSTM[:2] * 2, False, 1, 0.0, False, True, True
    )[0],
    gru=lambda steps: call(torch.gru, steps, _state(steps), GRU, True, 1, 0.0, False, False, True)[0],
    gru_time_first=lambda steps: call(
        torch.gru, steps.transpose(0, 1), _state(steps, 2), GRU[:2] * 2, False, 2, 0.0, False, False, False
    )[0],
    gru_both_ways=lambda steps: call(
        torch.gru, steps, _state(steps, 2) + 0.5, GRU * 2, True, 1, 0.0, False, True, True
    )[1],
)


def _widened(weight, traced):
    return traced.tracer.create_proxy("call_method", "float", (weight,), {})


def _buckets(distances, exact, most):
    """T5 rounds a logarithm down, which is a whole number at some distances."""
    return ((distances.float() / exact).log() / math.log(most / exact) * exact).to(torch.long)


# A piece has no integers but its lookups' indices. The models for `generate` are converted with theirs.
INTEGERS = each(slopes=lambda ids: ids.new_ones((), dtype=torch.float32).mul(0.7) ** ids * ids) | exact(
    buckets=lambda counts: torch.stack([_buckets(counts, 8, 128), _buckets(counts, 16, 128), _buckets(counts, 8, 256)]),
    to_integers=lambda x: x.clamp(-1e6, 1e6).long(),
    from_integers=lambda counts: counts.float() + counts.to(dtype=torch.float32, device="cpu"),
    mixed=lambda counts: counts * 0.5 + counts / 4 - counts,
    widened=lambda tokens: tokens * _widened(GAIN.half(), tokens) * _widened(BIAS.bfloat16().sign(), tokens),
    like_integers=lambda counts: (
        torch.ones_like(counts, dtype=torch.float32) + counts.new_ones((), dtype=torch.float32)
    ),
    index=lambda tokens, ids: tokens.transpose(0, 2)[ids - 8],
    index_select=lambda tokens, ids: tokens.index_select(2, ids[0]),
)

GROUPS = {
    "moves": MOVES,
    "elements": ELEMENTS,
    "reductions": REDUCTIONS,
    "images": IMAGES,
    "layers": LAYERS,
    "attention": ATTENTION,
}

# A runtime computes each of these differently at some size or value, or cannot convert it.
LEFT_TO_TORCH = exact(
    transposed=lambda long: long.mT,
    windows=lambda signal: signal.unfold(-1, 4, 2),
    chunk_free=lambda rows: rows.chunk(2, -1)[1],
    add_flags=lambda flags, others: flags + others,
    masked_fill_flags=lambda flags, others: flags.masked_fill(others, True),
    round_decimals=lambda x: x.round(decimals=1),
    frac=lambda x: x.frac(),
    isinf=lambda x: (x * x).isinf(),
    nan_to_num=lambda x: (x * x).nan_to_num(),
    floor_divide=lambda x, y: x // y,
    div_floor=lambda x: x.div(0.1, rounding_mode="floor"),
    div_trunc=lambda x: x.div(0.1, rounding_mode="trunc"),
    remainder=lambda x: x % 0.7,
    fmod=lambda x: x.fmod(0.7),
    threshold=lambda x: F.threshold(x, 0.5, 2.0),
    hardshrink=lambda x: F.hardshrink(x),
    softshrink=lambda x: F.softshrink(x),
    exp2=lambda x: x.exp2(),
    atan2=lambda x, y: x.atan2(y),
    cosine=lambda rows, more: F.cosine_similarity(rows, more, -1),
    batch_norm_of_batch=lambda image: F.batch_norm(image, None, None, training=True),
    max_values=lambda rows: rows.max(1)[0],
    adaptive_max_pool_uneven=lambda image: F.adaptive_max_pool2d(image, (3, 5)),
    nearest_fraction=lambda image: F.interpolate(image, scale_factor=1.7),
    nearest_exact=lambda image, large: F.interpolate(image, large.shape[2:], mode="nearest-exact"),
    avg_pool_ceil=lambda image: F.avg_pool2d(image, 3, 2, 1, ceil_mode=True),
    avg_pool_divisor=lambda image: F.avg_pool2d(image, 2, divisor_override=3),
    bilinear_to_one=lambda image: F.interpolate(image, (1, 5), mode="bilinear"),
    bilinear_fraction=lambda image: F.interpolate(image, scale_factor=1.7, mode="bilinear"),
    bilinear_antialias=lambda image: F.interpolate(image, (4, 5), mode="bilinear", antialias=True),
    conv_unbatched=lambda image: call(torch.conv2d, image[0], KERNEL, SHIFT),
    max_pool_unbatched=lambda rows: F.max_pool2d(rows, 2),
    avg_pool_unbatched=lambda rows: F.avg_pool2d(rows, 2),
    add_to_flags=lambda x, flags: flags + x,
    attention_5d=lambda query: _attend(query[None], query[None], query[None]),
    floor_of_quotient=lambda x: (x / 41).floor(),
    norm_of_matrix=lambda long: torch.linalg.norm(long, 2),
    amax_of_all=lambda rows: rows.amax(),
    norm_without_epsilon=lambda long: F.layer_norm(long, (500,), eps=0),
    bits=lambda x: x.view(torch.int32).view(torch.float32),
    into=lambda x, y: torch.add(x, y, out=x * 2),
    nearest_free=lambda image, large: F.interpolate(image, large.shape[2:]),
    squeeze_in_place=lambda long: (long[:1] * 2).squeeze_(0),
    nearest_tripled=lambda image: F.interpolate(image, scale_factor=3),
    sorted=lambda rows: rows.sort()[0],
    special=lambda x: x.digamma(),
)
