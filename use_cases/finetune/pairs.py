"""Image-caption pairs, from a folder with captions.csv or from MNIST's labels."""

import csv
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

import itw

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
Rows = list[tuple[Path | Tensor, str]]


class Pairs(Dataset):
    def __init__(self, rows: Rows, tokenizer: Any, config: itw.TrainingConfiguration) -> None:
        self.rows, self.config = rows, config
        self.captions = sorted({caption for _, caption in rows})
        self.numbers = {caption: number for number, caption in enumerate(self.captions)}
        self.encoded = tokenizer(
            self.captions,
            padding=True,
            truncation=True,
            max_length=config.caption_tokens,
            return_tensors="pt",
        )

    def __len__(self) -> int:
        return len(self.rows)

    def picture(self, index: int) -> Image.Image:
        source, size = self.rows[index][0], self.config.image_size
        if isinstance(source, Tensor):
            return Image.fromarray((source[0] * 255).byte().numpy()).resize((size, size))
        try:
            with Image.open(source) as image:
                return image.convert("RGB").resize((size, size))
        except OSError as error:
            raise itw.DataError(f"Cannot read {source} ({error}). Remove its row.") from None

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor, int]:
        """Pixels, tokens, their mask, and a number that equal captions share."""
        pixels = torch.from_numpy(np.array(self.picture(index).convert("RGB"))) / 255
        mean, std = torch.tensor(self.config.image_mean), torch.tensor(self.config.image_std)
        number = self.numbers[self.rows[index][1]]
        tokens, mask = self.encoded.input_ids[number], self.encoded.attention_mask[number]
        return ((pixels - mean) / std).permute(2, 0, 1), tokens, mask, number


def read_rows(folder: Path | None, download: bool, test_pairs: int) -> tuple[Rows, Rows]:
    """The training rows and the test rows."""
    if folder and not download and not any(folder.glob("*ubyte*")):
        rows = shuffled(from_table(folder / "captions.csv"))
        held_out = min(test_pairs, len(rows) // 5)
        return rows[held_out:], rows[:held_out]
    train, test = (
        [(image, f"the digit {DIGITS[label]}") for image, label in digits]
        for digits in (itw.load_mnist(split, folder, download) for split in ("train", "test"))
    )
    return train, shuffled(test)[:test_pairs]


def shuffled(rows: Rows) -> Rows:
    return random.Random(0).sample(rows, len(rows))  # The same on every worker and in every run.


def from_table(table: Path) -> Rows:
    if not table.is_file():
        raise itw.DataError(f"There is no {table}. Give a folder with it, or with IDX files.")
    rows: Rows = []
    with table.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file)
        for row in reader:
            image, caption = row.get("image"), (row.get("caption") or "").strip()
            if not (image and caption and (table.parent / image).is_file()):
                raise itw.DataError(
                    f"{table}, line {reader.line_num}: under the header `image,caption`, give an "
                    f"existing file and its caption, not {row}."
                )
            rows.append((table.parent / image, caption))
    if len(rows) < 10:
        raise itw.DataError(f"{table} has {len(rows)} pairs. Give at least 10.")
    return rows
