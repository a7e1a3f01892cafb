"""PyTorch's DistributedDataParallel."""

from functools import partial
from operator import attrgetter, is_not
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from itw.config.settings import Positive, Size
from itw.data.batches import map_tensors, tensors_in
from itw.errors import StrategyError, UnsupportedError
from itw.messages import notice
from itw.strategies import _compat
from itw.strategies.base import StrategyOptions, TorchDistributedStrategy
from itw.strategies.compiled_graphs import cut_at_buckets
from itw.strategies.modules import Holder
from itw.strategies.replica import Replica, unused_parameters_error
from itw.strategies.rider import SLOTS
from itw.strategies.sparse import posing_as_dense, sparse_layers


class DDPOptions(StrategyOptions):
    """The options of `TorchDDPStrategy`."""

    bucket_cap_mb: Positive = 25
    gradient_as_bucket_view: bool = True
    workers_per_sample: Size = 1


class TorchDDPStrategy(TorchDistributedStrategy):
    """Trains with PyTorch's `DistributedDataParallel`. Its name is `ddp`.

    Every worker holds the whole model. On one worker it runs undistributed, and says so.

    Args:
        backend: `"nccl"` or `"gloo"`. It follows the device, so it is only checked.
        **options: Those of `TorchDistributedStrategy`, DDP's own `bucket_cap_mb` (25) and
            `gradient_as_bucket_view` (True), and `workers_per_sample` (1), the number of workers
            that each compute a part of every sample through `itw.sample`.

    Raises:
        ConfigurationError: An option is unknown or has a wrong value.
    """

    name = "ddp"
    Options = DDPOptions
    _mesh_options = ("workers_per_sample",)

    def start_engine(self) -> None:
        """Start the process group, if there are several workers."""
        if self.is_distributed:
            self.job.start_group(self.device())
        elif not self.job.launch.notice:
            notice("One worker was started, so ddp runs undistributed.")

    def replicate(self, module: nn.Module, optimizers: list[Optimizer], options: Any) -> Replica:
        """Make a replica under DDP, or a plain one on one worker.

        Args:
            module: The user's model.
            optimizers: The optimizers that train it, if any.
            options: The strategy's options for this model.

        Returns:
            The replica, not yet started.
        """
        kind = DDPReplica if self.is_distributed else Replica
        return kind(self, module, optimizers, options)


class DDPReplica(Replica):
    """A whole model whose gradients `DistributedDataParallel` averages."""

    engine: Any = None
    _is_prepared = _is_plain = False
    _last_pass: int | None = None
    _buckets: list[Tensor] | None = None
    _has_packed = False

    def _wrap(self) -> None:
        super()._wrap()
        if self.trained:
            self.engine = self._start_engine()
            # DDP's buffer broadcast breaks a network that runs twice before one backward pass.
            _compat.ddp_stop_buffer_broadcasts(self.engine)
            self.undo.callback(self._stop_engine)
            cut_at_buckets(self, self.options.bucket_cap_mb * 2**20)
            # DDP's own all-reduce takes no complex type in torch 2.8.
            if self.reduce_dtype or any(self.originals[at].is_complex() for at in self.trained):
                self.engine.register_comm_hook(self.reduce_dtype, _average_rounded)

    def _start_engine(self) -> nn.Module:
        # DDP sends an embedding's rows alone only over gloo, and only if every pass uses it.
        sends_rows = dist.get_backend() == "gloo" and not self.options.find_unused_parameters
        layers = sparse_layers(self.module)
        left_to_ddp = {layer.weight for layer in layers if sends_rows}
        for parameter in map(self.originals.__getitem__, self.trained):
            if parameter not in left_to_ddp:
                self.sparse.watch(parameter, parameter)
        holder, self._is_plain = Holder(self.module), self._has_plain_passes()
        if rider := self._new_rider():
            self.rider = holder.rider = rider
        with posing_as_dense([] if sends_rows else layers):
            return self._make_engine(holder)

    def _make_engine(self, holder: Holder) -> nn.Module:
        return DistributedDataParallel(holder, init_sync=False, **self._engine_options())

    def _engine_options(self) -> dict[str, Any]:
        names = ("find_unused_parameters", "bucket_cap_mb", "gradient_as_bucket_view")
        return {name: getattr(self.options, name) for name in names}

    def _arm(self, result: Any) -> Any:
        if self.engine is None:
            return result
        self.check_reduced()
        self._is_prepared = self.engine.require_backward_grad_sync = self.runtime.syncs
        if self._is_plain and isinstance(self.engine, DistributedDataParallel):
            if not self._is_prepared:
                return result
            _compat.ddp_prepare_backward(self.engine)  # All that its forward pass would do here.
            return self.rider.attach(result) if self.rider else result
        tensors = self.engine(lambda: tensors_in(result))
        for tensor in tensors if self.runtime.arms_in_forward else ():
            if tensor.requires_grad:
                tensor.register_hook(self._prepare_again)
        passed = iter(tensors)
        return map_tensors(result, lambda _: next(passed))

    def _prepare_again(self, gradient: Tensor) -> None:
        """DDP averages only the first backward pass after a forward pass."""
        current = _compat.backward_pass_id()
        if current == self._last_pass or not _compat.accumulates_gradients():
            return
        prepared, self._is_prepared, self._last_pass = self._is_prepared, False, current
        if prepared or self.engine is None or not self.runtime.syncs or self._is_reducing():
            return
        if self.options.find_unused_parameters:
            raise StrategyError(
                "With find_unused_parameters, a second loss.backward() would not be averaged over "
                "the workers. Call strategy.backward on the sum of the losses."
            )
        _compat.ddp_prepare_backward(self.engine)

    def check_reduced(self) -> None:
        # DDP itself would say so only at the next forward pass, while the other workers hang.
        if self._is_reducing():
            if frozen := [at for at in self.trained if not self.parameters[at].requires_grad]:
                raise UnsupportedError(
                    f"{self.names[frozen[0]]} was frozen where the engine cannot follow, so DDP "
                    f"waits for its gradient. {self._when_to_change()} Or set "
                    "find_unused_parameters: true."
                )
            names = [self.names[at] for at in self.trained if self.parameters[at].grad is None]
            raise unused_parameters_error(names or ["some parameters"], self.strategy.global_rank())

    def gradients(self) -> list[Tensor]:
        if not self._is_plain:
            return super().gradients()
        found = map(attrgetter("grad"), self.parameters)  # None of them is sparse.
        return list(filter(partial(is_not, None), found))

    def packed_gradients(self) -> list[Tensor]:
        first = self.parameters[self.trained[0]].grad
        if first is None or not self.options.gradient_as_bucket_view:
            return []
        if self._buckets is not None:
            return self._buckets
        buckets = _whole_buffers(self.gradients(), SLOTS)
        # DDP makes them anew after the first pass. Keeping those would double their memory.
        if self._has_packed:
            self._buckets = buckets
        self._has_packed = True
        return buckets

    def bears_frozen(self) -> bool:
        return bool(self.options.find_unused_parameters)

    def _is_reducing(self) -> bool:
        return self.engine is not None and _compat.ddp_is_reducing(self.engine)

    def _stop_engine(self) -> None:
        _compat.ddp_remove_hooks(self.engine)
        self.engine = self._buckets = None


def _whole_buffers(views: list[Tensor], spare: int) -> list[Tensor]:
    """The memory that these are views of; or nothing, if it has over `spare` other elements."""
    firsts = {view.untyped_storage().data_ptr(): view for view in views}
    buffers = [view.new_empty(0).set_(view.untyped_storage()) for view in firsts.values()]
    others = sum(map(len, buffers)) - sum(view.numel() for view in views)
    return buffers if others <= spare else []


def _average_rounded(dtype: torch.dtype | None, bucket: dist.GradBucket) -> Future[Tensor]:
    """DDP refuses torch's own hook for bf16 on gloo, which can do it."""
    whole = bucket.buffer().div_(dist.get_world_size())
    real = torch.view_as_real(whole) if whole.is_complex() else whole
    sent = whole.to(dtype) if dtype and whole.is_floating_point() and not whole.is_sparse else real

    def deliver(done: Future[list[Tensor]]) -> Tensor:
        real.copy_(done.value()[0])
        return whole

    return dist.all_reduce(sent, async_op=True).get_future().then(deliver)
