"""An encoder of neurons, and a contrastive loss with parameters of its own."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class UnitEncoder(nn.Module):
    """Summarises each unit's spikes over time, then lets the units of a window see each other."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.over_time = nn.Sequential(
            nn.Conv1d(1, 16, 9, stride=2, padding=4),
            nn.GELU(),
            nn.Conv1d(16, 32, 8, stride=4, padding=4),
            nn.GELU(),
            nn.Conv1d(32, width, 5, stride=3, padding=2),
            nn.GELU(),
            nn.AdaptiveAvgPool1d(1),
            nn.Flatten(),
            nn.LayerNorm(width),
        )
        self.over_units = nn.TransformerEncoderLayer(
            width, 4, 2 * width, dropout=0.0, batch_first=True, norm_first=True
        )

    def forward(self, counts: Tensor, present: Tensor) -> Tensor:
        """From (windows, units, views, bins) to (windows, units, views, width)."""
        windows, units, views, bins = counts.shape
        summaries = self.over_time(counts[present].view(-1, 1, bins))
        tokens = summaries.new_zeros(windows, units, views, summaries.shape[1])
        tokens[present] = summaries.unflatten(0, (-1, views))
        padding = ~present.repeat_interleave(views, dim=0)
        mixed = self.over_units(tokens.transpose(1, 2).flatten(0, 1), src_key_padding_mask=padding)
        return mixed.unflatten(0, (windows, views)).transpose(1, 2)


class UnitContrast(nn.Module):
    """Each unit must find itself in the other view, among the units of its own recording.

    Units of other recordings are no negatives: telling recordings apart teaches nothing of cells.
    """

    def __init__(self, width: int, temperature: float) -> None:
        super().__init__()
        self.projector = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 32))
        self.temperature = temperature

    def forward(self, embeddings: Tensor, present: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        first, second = F.normalize(self.projector(embeddings).float(), dim=-1).unbind(2)
        similarity = first @ second.mT / self.temperature
        both_ways = torch.stack([similarity, similarity.mT])
        logits = both_ways.masked_fill(~present[:, None], -torch.inf)[:, present].flatten(0, 1)
        itself = present.nonzero()[:, 1].repeat(2)
        matched = (logits.argmax(1) == itself).float().mean()
        return F.cross_entropy(logits, itself), {"matched": matched}
