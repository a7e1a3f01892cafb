"""The one interface to every engine."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from itw.cluster.threads import patient_gloo
from itw.data.loader import ShardedLoader
from itw.errors import ConfigurationError, StrategyError, WorkerMismatchError
from itw.strategies import checks, gradients, partners, split_samples
from itw.strategies.core import StrategyCore, StrategyOptions
from itw.strategies.modules import callable_parts
from itw.strategies.moved import MovedToRuntime
from itw.strategies.offloaded_init import build_offloaded
from itw.strategies.rebuilding import follow_own_loop
from itw.strategies.replica import Replica
from itw.strategies.runtime import Runtime
from itw.strategies.stand_in import for_engine
from itw.strategies.trainable import Flags
from itw.strategies.whole_weights import in_place_of_shards


class TorchDistributedStrategy(StrategyCore, MovedToRuntime):
    """The base of all strategies: it trains a model in step on all workers.

    Pass a strategy to a trainer, or use it in a loop of your own. There, a `with` block calls
    `init` and `clean_up`, and an error that leaves the block ends the other workers too.

    To add an engine, set `name` and `Options`, start it in `start_engine`, and return a subclass of
    `itw.strategies.replica.Replica` from `replicate`.

    Args:
        backend: `"nccl"` or `"gloo"`. It follows the device, so it is only checked.
        **options: `device` (a GPU if there is one), `worker_timeout` (600 seconds),
            `find_unused_parameters` (False), `reduce_precision` (`"fp32"`), and those that the
            engine adds.

    Raises:
        ConfigurationError: An option is unknown or has a wrong value.
    """

    runtime: Runtime
    """What the strategy offers to a trainer's loop. A loop of your own does not need it."""

    def __init__(self, backend: str | None = None, **options: Any) -> None:
        super().__init__(backend, **options)
        self.is_initialized = False
        """Whether the strategy is between `init` and `clean_up`."""
        self.resources = contextlib.ExitStack()
        """Closed by `clean_up`."""
        self.runtime = Runtime(self)
        self._pass_on_overrides(self.runtime)

    # Life

    def init(self) -> None:
        """Join the job and start the engine. Every worker must call it; a second call does nothing.

        Raises:
            ConfigurationError: `backend` does not fit the device.
            LaunchError: The workers were started in a way that this strategy cannot use.
        """
        if self.is_initialized:
            return
        self._job = self._device = self._worker_mesh = None
        with self.job.watchdog.reporting():
            wanted = "nccl" if self.device().type == "cuda" else "gloo"
            if self.options.backend not in (None, wanted):
                raise ConfigurationError(
                    f"backend is {self.options.backend!r}, but the device is {self.device()}, "
                    f"which uses {wanted}. Leave backend out: it follows the device."
                )
            with contextlib.ExitStack() as undo_on_error:
                undo_on_error.push(self.resources)
                self.resources.enter_context(self.job.in_use())
                self.start_engine()
                self._connect_mesh()
                self.resources.enter_context(patient_gloo())
                undo_on_error.pop_all()
        self.is_initialized = True

    def _connect_mesh(self) -> None:
        """Make its process groups now, while every worker is known to be here."""
        if not (sizes := self._mesh_sizes()):
            return
        for rank, theirs in enumerate(everyones := self.allgather_obj(sizes)):
            if theirs != everyones[0]:
                raise WorkerMismatchError(
                    f"Worker 0 has the layout {everyones[0]}, but worker {rank} has {theirs}. Give "
                    "all of them the same strategy."
                )
        mesh = self.worker_mesh
        for group in (mesh.tensor, mesh.sample, mesh.partners, mesh.data, mesh.holders):
            for on_cpu in (True, False) if group.size > 1 else ():
                self.job.process_group(group, on_cpu=on_cpu)
        for option, group in (
            ("tensor_parallel", mesh.tensor),
            ("workers_per_sample", mesh.sample),
        ):
            if mesh.spans_nodes(group):
                self.runtime.tell(
                    f"The groups of {option} span nodes, so activations cross the network in every "
                    "layer. They are faster inside a node."
                )
        if mesh.sample.size > 1:
            self.resources.enter_context(split_samples.splitting(self))

    def start_engine(self) -> None:
        """Make the engine ready. `init` calls this, and an engine overrides it.

        Whatever must be undone by `clean_up` goes on `resources`.
        """

    def clean_up(self) -> None:
        """Give each model back whole, and stop the engine.

        Every worker must call it. The process group stays for reuse, and is closed at exit.
        """
        if self.is_initialized:
            self.is_initialized = False
            with self.resources:
                self.runtime.release(self.runtime.replicas)

    def __enter__(self) -> Self:
        self.init()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, Exception | KeyboardInterrupt):
            self.runtime.explain(error)
            self.job.watchdog.fail(error)
        self.clean_up()

    def describe(self) -> dict[str, Any]:
        """Describe this strategy in values that JSON can hold.

        Returns:
            Its name and the options that it was given, which `get_strategy` takes.
        """
        chosen = self._chosen
        return {"name": self.name} | {k: v for k, v in chosen.as_json().items() if chosen.is_set(k)}

    # Wrap

    def distributed(
        self, model: Any, optimizer: Any, lr_scheduler: Any = None, **engine_options: Any
    ) -> tuple[Any, Any, Any]:
        """Make a model train in step on all workers, starting from the main worker's weights.

        The model and optimizer are changed in place, so they keep their classes and methods, and a
        scheduler stays attached. Every worker must make this call, once for each model. In a loop
        of your own, make it again between updates after freezing or unfreezing parameters, or
        adding a parameter group.

        Args:
            model: A module or a list of modules. It is moved to this worker's device.
            optimizer: An optimizer over the model's parameters, a list of them, or None. ZeRO 1-3
                need one.
            lr_scheduler: A scheduler, which is returned as it is.
            **engine_options: Options of the strategy that hold for this model alone.

        Returns:
            The `model`, `optimizer` and `lr_scheduler` that were passed in.

        Raises:
            StrategyError: The model is no module, or is distributed already and has not changed; or
                an optimizer holds tensors that are not its parameters.
            UnsupportedError: The engine cannot train this model or optimizer exactly.
            WorkerMismatchError: The workers built different models.
        """
        self.init()
        module = nn.ModuleList(model) if isinstance(model, list | tuple) else model
        optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        optimizers = [each for each in optimizers if each is not None]
        if not isinstance(module, nn.Module):
            raise StrategyError(f"distributed() takes a module, not a {type(model).__name__}.")
        if replica := self.runtime.replica_of(module):
            flags = self.runtime.flags.get(replica)
            is_same = flags and replica.parts == callable_parts(module) and not engine_options
            if flags and is_same and follow_own_loop(replica, flags, optimizers):
                return model, optimizer, lr_scheduler
            raise StrategyError("This model is distributed already. Call distributed() once on it.")
        if fixed := engine_options.keys() & self._mesh_options:
            raise StrategyError(f"Set {min(fixed)} on the strategy, not in distributed().")
        if self.worker_mesh.sample.size > 1:
            split_samples.warn_of_local_statistics(self, module)
        if self.runtime.in_trainer:
            optimizers = list(map(for_engine, optimizers))
        self.runtime.before_wrap(module, optimizers)
        checks.require_same_model(module, self)
        checks.require_own_parameters(module, optimizers)
        if not self.runtime.in_trainer:  # A trainer compares these, and more.
            checks.compare_optimizers(optimizers, self)
        self._start(
            replica := self.replicate(module, optimizers, self.options_with(engine_options))
        )
        if not self.runtime.in_trainer:
            self.runtime.flags[replica] = Flags([module])
            self._check_models()
        return model, optimizer, lr_scheduler

    def _check_models(self) -> None:
        """Every model has been distributed. An engine raises here if an option fitted none."""

    def _shard_frozen(self, module: nn.Module) -> None:
        """For a model that a trainer only calls, such as a teacher."""
        replica = self.replicate(module, [], self.options)
        replica.is_guest = True
        self._start(replica)

    def _start(self, replica: Replica) -> None:
        try:
            replica.start()
        except BaseException:
            replica.undo.close()
            raise
        if not self.runtime.replicas and not self.runtime.in_trainer and self.is_distributed:
            watching = self.job.watchdog.watching(self.options.worker_timeout, strict=False)
            self.resources.enter_context(watching)
        self.resources.enter_context(patient_gloo())  # The engine may have made groups of its own.
        self.runtime.replicas.append(replica)

    @abstractmethod
    def replicate(self, module: nn.Module, optimizers: list[Optimizer], options: Any) -> Replica:
        """Make the engine's replica of a model. `distributed` calls this, and an engine defines it.

        Args:
            module: The user's model.
            optimizers: The optimizers that train it, if any.
            options: What `options_with` returned.

        Returns:
            The replica, not yet started.

        Raises:
            UnsupportedError: The engine cannot train this model or optimizer exactly.
        """

    def options_with(self, engine_options: dict[str, Any]) -> StrategyOptions:
        """Work out one model's options. An engine overrides this to accept other spellings.

        Args:
            engine_options: The keyword arguments that `distributed` was given.

        Returns:
            The strategy's options with these laid over them.

        Raises:
            ConfigurationError: An option is unknown or has a wrong value.
        """
        return self.Options(self.options, **engine_options)

    def build(self, factory: Callable[[], nn.Module]) -> nn.Module:
        """Build a model that may be too large for one worker's memory.

        Under FSDP and ZeRO 3, each large parameter leaves memory as soon as it exists, and the
        model's values are right only after `distributed`. Other strategies just call `factory`.

        Args:
            factory: A function that builds and initialises the model as usual.

        Returns:
            The model, to pass to `distributed`.

        Raises:
            ConfigurationError: The main worker's temporary folder has no room for the weights.
        """
        if self.shards_parameters:
            return build_offloaded(factory, keep_values=self.is_main_worker)
        return factory()

    @contextlib.contextmanager
    def whole_weights(self, module: nn.Module) -> Iterator[None]:
        """Make sharded weights whole inside a `with` block, to read or change them.

        Every worker must enter the block, and make the same changes, which are kept. Gradients are
        off inside, and a sharded model cannot be called or stepped there. Weights that the engine
        holds in 16 bits appear as their fp32 masters.

        Args:
            module: The model, or one of its layers if the whole would not fit on a device.
        """
        replicas = self.runtime.replicas
        # Code that updates a teacher from the model expects both whole.
        is_model = any(module in each.parts and not each.is_guest for each in replicas)
        modules = [module, *(each.module for each in replicas if each.is_guest and is_model)]
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for shown in modules:
                for replica in (each for each in replicas if each.holds(shown)):
                    if self.shards_parameters and not replica.shown_whole:
                        stack.enter_context(replica.paused())
                    stack.enter_context(replica.unrounded(shown))
                stack.enter_context(in_place_of_shards(self, shown))
            yield

    # Data

    def create_dataloader(self, dataset: Any, *args: Any, **options: Any) -> ShardedLoader:
        """Make a loader that deals a dataset's batches out to the workers.

        Each sample is used once in an epoch. A worker that is left without a batch at the end gets
        a filler (see `is_filler`), which has no weight in the gradient.

        Args:
            dataset: A dataset, a function that returns a batch, or a `DataLoader`, whose settings
                are then used in place of the other arguments.
            *args: `DataLoader`'s arguments after the dataset. The batch size is per worker.
            **options: `DataLoader`'s keyword arguments.

        Returns:
            An iterable of this worker's batches. Each pass over it is the next epoch.

        Raises:
            ConfigurationError: An argument is wrong, or cannot be honoured.
            DataError: The dataset is empty or is of no known kind.
        """
        if isinstance(dataset, ShardedLoader):
            return dataset
        if isinstance(dataset, DataLoader):
            return ShardedLoader.like(self, dataset)
        return ShardedLoader(self, dataset, *args, **options)

    # Train

    def backward(self, loss: Tensor, replicas: Sequence[Replica] | None = None) -> None:
        """Run the backward pass, and average the gradients over the workers unless in `no_sync`.

        A batch from `create_dataloader` is weighted by its share of the update's samples, so that
        uneven batches give the gradient that one process would get.

        Args:
            loss: The mean loss of this worker's batch.
            replicas: The replicas that the loss trains. Trainers pass this; leave it out.

        Raises:
            StrategyError: The loss is not one number that requires a gradient.
            UnsupportedError: The loss leaves parameters out without `find_unused_parameters`.
            WorkerMismatchError: Workers that share a micro-batch have different losses.
        """
        if replicas is None:
            # With several models, their forward passes have said which of them take part.
            replicas = self.runtime.replicas if len(self.runtime.replicas) == 1 else ()
        if loss.numel() != 1 or not loss.requires_grad:
            raise StrategyError(
                f"The loss must be one number that depends on the model, but it has shape "
                f"{tuple(loss.shape)} and requires_grad={loss.requires_grad}. Return its mean, "
                "and do not detach it."
            )
        if self.worker_mesh.partners.size > 1 and not self.is_filler:
            partners.require_alike(self, "The loss", loss)
        scaled = loss if self.runtime.scale == 1 else loss * self.runtime.scale
        for replica in replicas:
            scaled = replica.arm(scaled)
        with self.runtime.leaves_hooked(scaled):
            self.run_backward(scaled)
        for replica in replicas:
            replica.check_reduced()

    def run_backward(self, loss: Tensor) -> None:
        """Start autograd. An engine that has a backward call of its own overrides this.

        Args:
            loss: The loss, already weighted.
        """
        loss.backward()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Accumulate gradients inside a `with` block, leaving their averaging to a later pass.

        Put it around the forward and backward passes of each micro-batch but an update's last.
        """
        before, self.runtime.syncs = self.runtime.syncs, False
        try:
            yield
        finally:
            self.runtime.syncs = before

    def clip_grad_norm_(self, model: nn.Module, max_norm: float) -> float:
        """Clip the 2-norm of a model's whole gradient, however it is sharded.

        Every worker must call it, between the last backward pass and the step.

        Args:
            model: A model that was passed to `distributed`.
            max_norm: The largest norm to let through.

        Returns:
            The norm before clipping.

        Raises:
            StrategyError: The model is not distributed.
        """
        if (replica := self.runtime.replica_of(model)) is None:
            raise StrategyError("Call distributed() on the model before clipping its gradients.")
        local = replica.gradients()
        square = gradients.squared_norm(replica.counted(local)).cpu()
        norm = (self.sum_in_place(square) if replica.shards_gradients else square).sqrt().item()
        gradients.scale(local, gradients.clip_factor(norm, max_norm))
        return norm
