"""An ordinary Lightning model and data module."""

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader

import itw


class Classifier(LightningModule):
    def __init__(self, lr: float = 1e-3) -> None:
        super().__init__()
        self.lr = lr
        self.network = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.MaxPool2d(2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(32 * 7 * 7, 128),
            nn.ReLU(),
            nn.Linear(128, 10),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, labels = batch
        loss = nn.functional.cross_entropy(self(images), labels)
        self.log("train_loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        images, labels = batch
        accuracy = (self(images).argmax(1) == labels).float().mean()
        self.log("validation_accuracy", accuracy, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)


class Digits(LightningDataModule):
    def __init__(
        self, batch_size: int = 32, folder: str | None = None, download: bool = False
    ) -> None:
        super().__init__()
        self.batch_size, self.folder, self.download = batch_size, folder, download

    def prepare_data(self) -> None:
        self.split("test")  # One worker runs this, so only one downloads.

    def split(self, name: str) -> torch.utils.data.TensorDataset:
        return itw.load_mnist(name, self.folder, self.download)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.split("train"), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.split("validation"), self.batch_size)
