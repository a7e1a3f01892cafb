"""BatchNorm over all workers' samples, on any device and engine. torch's own needs CUDA."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from itw.strategies import split_samples
from itw.strategies.collectives import Collectives


def synchronised_forward(layer: _BatchNorm, peers: Collectives | None, inputs: Tensor) -> Tensor:
    """Over the parts of a split sample, and with `peers`, over their micro-batches too."""
    split, is_filler = split_samples.current(), peers and peers.is_filler
    if not (layer.training or split and layer.running_mean is None):
        return _BatchNorm.forward(layer, inputs)
    layer._check_input_dim(inputs)
    values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    others = [0, *range(2, inputs.ndim)]
    shape = [1, -1] + [1] * (inputs.ndim - 2)
    count = 0 if is_filler else inputs.numel() // inputs.shape[1]

    # Centring first keeps the variance exact; float64 does so when the workers' means are joined.
    own_mean = values.mean(others)
    centred = values - own_mean.view(shape)
    mean, variance = own_mean.double(), (centred * centred).mean(others).double()
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean * mean]) * count
    if is_filler:
        moments = moments.nan_to_num(0.0, 0.0, 0.0)
    if split:
        parts = split.group.join(moments[None], 0, [1] * split.group.size)
        # After a `join`, each worker has the whole, whose values must count once.
        moments = torch.where((parts == parts[0]).all(), parts.mean(0), parts.sum(0))
    if peers and layer.training:
        moments = peers.all_reduce(moments, differentiable=True)
    total, first, second = moments
    total = total.detach()
    mean = first / total
    variance = (second / total - mean * mean).clamp_min(0)
    if layer.track_running_stats:
        _track(layer, mean.detach(), variance.detach() * total / (total - 1).clamp_min(1))

    scale = torch.rsqrt(variance + layer.eps)
    scale = scale if layer.weight is None else scale * layer.weight
    shift = (own_mean - mean) * scale
    shift = shift if layer.bias is None else shift + layer.bias
    scale, shift = (part.to(values.dtype).view(shape) for part in (scale, shift))
    return torch.addcmul(shift, centred, scale).to(inputs.dtype)


def _track(layer: _BatchNorm, mean: Tensor, variance: Tensor) -> None:
    seen = layer.num_batches_tracked
    assert seen is not None and layer.running_mean is not None and layer.running_var is not None
    seen.add_(1)
    for running, value in ((layer.running_mean, mean), (layer.running_var, variance)):
        if layer.momentum is None:
            # The rate stays a tensor: reading the count would make the host wait for a GPU.
            running.lerp_(value.to(running.dtype), seen.double().reciprocal().to(running.dtype))
        else:
            running.lerp_(value.to(running.dtype), layer.momentum)
