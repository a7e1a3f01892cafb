"""Send a run's figures to the places where people look. A tracker's library loads on first use."""

from itw.loggers.base import Logger
from itw.loggers.collection import LoggersCollection
from itw.loggers.console import ConsoleLogger
from itw.loggers.csv import CSVLogger
from itw.loggers.jsonl import JSONLinesLogger
from itw.loggers.mlflow import MLFlowLogger
from itw.loggers.registry import get_logger
from itw.loggers.tensorboard import TensorBoardLogger
from itw.loggers.wandb import WandBLogger

__all__ = [
    "CSVLogger",
    "ConsoleLogger",
    "JSONLinesLogger",
    "Logger",
    "LoggersCollection",
    "MLFlowLogger",
    "TensorBoardLogger",
    "WandBLogger",
    "get_logger",
]
