"""A prior-fitted network (Müller and others, 2022), and its bucketed output distribution."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.special import ndtr, ndtri

_FREQUENCIES = 8


class PFN(nn.Module):
    """From a context of (x, y) points and some query x, the logits of each query's y buckets."""

    def __init__(self, width: int, layers: int, buckets: int) -> None:
        super().__init__()
        self.embed = nn.Linear(2 * _FREQUENCIES + 2, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, buckets),
        )

    def forward(self, x: Tensor, y: Tensor, query_x: Tensor) -> Tensor:
        context = x.shape[1]
        # With waves of x, a dot product can measure how close two points are.
        frequencies = torch.arange(1, _FREQUENCIES + 1, device=x.device) * 2.0
        angles = torch.cat([x, query_x], dim=1)[..., None] * frequencies
        known = F.pad(torch.stack([2 * y, torch.ones_like(y)], dim=2), (0, 0, 0, query_x.shape[1]))
        tokens = self.embed(torch.cat([angles.sin(), angles.cos(), known], dim=2))
        for block in self.blocks:
            tokens = block(tokens, context)
        return self.head(tokens[:, context:])


class Block(nn.Module):
    """All points attend to the context alone, so no query can change another's answer."""

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor, context: int) -> Tensor:
        normed = self.norm(tokens)
        parts = (self.query(normed), *self.key_value(normed[:, :context]).chunk(2, dim=2))
        by_head = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(*by_head)
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


def bucket_nll(logits: Tensor, y: Tensor) -> Tensor:
    """The mean negative log density of `y`.

    The buckets hold equal shares of a standard normal, and inside each the density has that
    normal's shape. So it covers the whole line, and compares directly with a Gaussian's.
    """
    buckets = logits.shape[-1]
    bucket = (ndtr(y) * buckets).long().clamp(max=buckets - 1)
    inside = math.log(buckets) - (y**2 + math.log(2 * math.pi)) / 2
    return F.cross_entropy(logits.flatten(0, -2).float(), bucket.flatten()) - inside.mean()


def bucket_quantile(logits: Tensor, level: float) -> Tensor:
    """The y below which the distribution has the share `level`."""
    mass = logits.double().softmax(-1)
    before = mass.cumsum(-1) - mass
    filled = ((level - before) / mass.clamp_min(1e-300)).clamp(0, 1)
    return ndtri(filled.mean(-1))
