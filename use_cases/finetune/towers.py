"""Two pretrained towers, each with a small adapter into one shared space."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoModel

import itw


def pretrained(kind: Any, name: str) -> Any:
    try:
        return kind.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise itw.ConfigurationError(
            f"Could not load {name!r} from a folder, the cache or huggingface.co. Check the name. "
            f"Without network access, run `hf download NAME --local-dir FOLDER` elsewhere, and "
            f"give that folder as image_tower or text_tower. transformers said: {error}"
        ) from None


def adapter(tower: Any, size: int) -> nn.Module:
    width = getattr(tower.config, "hidden_size", None) or tower.config.hidden_sizes[-1]
    return nn.Sequential(nn.Linear(width, 2 * size), nn.GELU(), nn.Linear(2 * size, size))


class Towers(nn.Module):
    def __init__(self, config: itw.TrainingConfiguration) -> None:
        super().__init__()
        self.image = pretrained(AutoModel, config.image_tower)
        self.text = pretrained(AutoModel, config.text_tower)
        self.image_adapter = adapter(self.image, config.embedding_size)
        self.text_adapter = adapter(self.text, config.embedding_size)

    def forward(self, pixels: Tensor, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        images = self.image(pixel_values=pixels).pooler_output.flatten(1)
        words = self.text(input_ids=tokens, attention_mask=mask).last_hidden_state
        texts = (words * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return (
            nn.functional.normalize(self.image_adapter(images)),
            nn.functional.normalize(self.text_adapter(texts)),
        )
