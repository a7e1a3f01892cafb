# The public names, one to a line. __init__.py reads this list, and loads each on first use.
import itw.sample
from itw.callbacks.base import Callback as Callback
from itw.callbacks.base import rank_zero_only as rank_zero_only
from itw.callbacks.early_stopping import EarlyStopping as EarlyStopping
from itw.callbacks.ema import EMA as EMA
from itw.callbacks.switch_to_lbfgs import SwitchToLBFGS as SwitchToLBFGS
from itw.checkpoint.export import export_checkpoint as export_checkpoint
from itw.checkpoint.export import export_weights as export_weights
from itw.checkpoint.export import load_weights as load_weights
from itw.cluster.local import launch as launch
from itw.config import TrainingConfiguration as TrainingConfiguration
from itw.data.mnist import load_mnist as load_mnist
from itw.errors import CheckpointError as CheckpointError
from itw.errors import ConfigurationError as ConfigurationError
from itw.errors import DamagedCheckpointError as DamagedCheckpointError
from itw.errors import DataError as DataError
from itw.errors import InstallError as InstallError
from itw.errors import ItwError as ItwError
from itw.errors import LaunchError as LaunchError
from itw.errors import MissingDependencyError as MissingDependencyError
from itw.errors import NonFiniteError as NonFiniteError
from itw.errors import StrategyError as StrategyError
from itw.errors import UnsupportedError as UnsupportedError
from itw.errors import WorkerError as WorkerError
from itw.errors import WorkerMismatchError as WorkerMismatchError
from itw.loggers import ConsoleLogger as ConsoleLogger
from itw.loggers import CSVLogger as CSVLogger
from itw.loggers import JSONLinesLogger as JSONLinesLogger
from itw.loggers import Logger as Logger
from itw.loggers import LoggersCollection as LoggersCollection
from itw.loggers import MLFlowLogger as MLFlowLogger
from itw.loggers import TensorBoardLogger as TensorBoardLogger
from itw.loggers import WandBLogger as WandBLogger
from itw.loggers import get_logger as get_logger
from itw.messages import ItwWarning as ItwWarning
from itw.optim.lars import LARS as LARS
from itw.optim.muon import Muon as Muon
from itw.strategies.accelerate import AccelerateStrategy as AccelerateStrategy
from itw.strategies.base import TorchDistributedStrategy as TorchDistributedStrategy
from itw.strategies.ddp import TorchDDPStrategy as TorchDDPStrategy
from itw.strategies.deepspeed import DeepSpeedStrategy as DeepSpeedStrategy
from itw.strategies.fsdp import FSDPStrategy as FSDPStrategy
from itw.strategies.horovod import HorovodStrategy as HorovodStrategy
from itw.strategies.registry import get_strategy as get_strategy
from itw.strategies.single import NonDistributedStrategy as NonDistributedStrategy
from itw.trainers.decorator import distributed as distributed
from itw.trainers.gan import GANTrainer as GANTrainer
from itw.trainers.lightning import TorchLightningTrainer as TorchLightningTrainer
from itw.trainers.scripts import ScriptParser as ScriptParser
from itw.trainers.trainer import TorchTrainer as TorchTrainer

__version__: str
sample = itw.sample
