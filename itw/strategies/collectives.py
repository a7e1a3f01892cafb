"""How workers talk. The same on every strategy; gradients alone go through the engine."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from itw.cluster import butterfly
from itw.cluster.job import Job
from itw.cluster.mesh import Group, Mesh
from itw.errors import ConfigurationError, WorkerError, WorkerMismatchError, unknown_name
from itw.strategies.gradients import without_nan
from itw.strategies.transport import OPERATIONS, GroupTransport, Transport

T = TypeVar("T")

_FEW_NUMBERS = 64
ACCELERATORS = ("cuda",)


class Collectives(ABC):
    """How workers learn their ranks and exchange tensors and objects.

    The calls that exchange something are collectives: every worker must make each of them, in the
    same order. With one worker they return at once.

    Where several workers share each micro-batch, `gather`, `all_gather` and `all_reduce` take one
    tensor from each data-parallel group, so that a sample counts once. The rest span all workers.
    """

    is_filler = False
    """Whether the current micro-batch only keeps this worker's collectives matched."""

    @property
    @abstractmethod
    def job(self) -> Job: ...

    @property
    @abstractmethod
    def worker_mesh(self) -> Mesh: ...

    @abstractmethod
    def device(self) -> torch.device: ...

    def global_rank(self) -> int:
        """Return this worker's number in the whole job, counted from 0."""
        return self.job.rank

    def local_rank(self) -> int:
        """Return this worker's number on its node, counted from 0."""
        return self.job.local_rank

    def global_world_size(self) -> int:
        """Return the number of workers in the whole job."""
        return self.job.world_size

    def local_world_size(self) -> int:
        """Return the number of workers on this worker's node."""
        return self.job.local_world_size

    @property
    def is_main_worker(self) -> bool:
        """Whether this is worker 0, which is the one to print and to write files."""
        return self.job.rank == 0

    @property
    def is_distributed(self) -> bool:
        """Whether the job has more than one worker."""
        return self.job.world_size > 1

    def barrier(self) -> None:
        """Wait until every worker has made this call."""
        self.sum_in_place(torch.zeros(1))

    def broadcast_obj(self, obj: T, src_rank: int = 0) -> T:
        """Send one worker's object to all.

        Args:
            obj: Anything that can be pickled. It is ignored on the workers that receive.
            src_rank: The worker that sends.

        Returns:
            The sender's object, on every worker.

        Raises:
            ConfigurationError: There is no worker of that rank.
        """
        self._check_rank(src_rank)
        box = [obj]
        if self.is_distributed:
            dist.broadcast_object_list(box, src_rank, group=self._control())
        return box[0]

    def allgather_obj(self, obj: T) -> list[T]:
        """Give every worker the objects of all.

        Args:
            obj: This worker's object, which can be anything that can be pickled.

        Returns:
            The workers' objects in rank order.
        """
        objects = [obj] * self.job.world_size
        if self.is_distributed:
            dist.all_gather_object(objects, obj, group=self._control())
        return objects

    def gather_obj(self, obj: T, dst_rank: int = 0) -> list[T] | None:
        """Give one worker the objects of all.

        Args:
            obj: This worker's object, which can be anything that can be pickled.
            dst_rank: The worker that receives.

        Returns:
            The workers' objects in rank order on `dst_rank`, and None elsewhere.

        Raises:
            ConfigurationError: There is no worker of that rank.
        """
        self._check_rank(dst_rank)
        objects = [obj] * self.job.world_size if self.job.rank == dst_rank else None
        if self.is_distributed:
            dist.gather_object(obj, objects, dst_rank, group=self._control())
        return objects

    def gather(self, tensor: Tensor, dst_rank: int = 0) -> list[Tensor] | None:
        """Give one worker the tensors of all, without gradients.

        Args:
            tensor: This worker's tensor. Shapes may differ between workers. In a filler
                micro-batch it is sent with no rows.
            dst_rank: The worker that receives.

        Returns:
            The workers' tensors in rank order and on the device of `tensor` on `dst_rank`, and
            None elsewhere.

        Raises:
            ConfigurationError: There is no worker of that rank.
        """
        own = tensor.detach()[:0] if self.is_filler and tensor.ndim else tensor.detach()
        tensors = self.gather_obj(own.to("cpu", copy=True), dst_rank)
        return tensors and [tensors[rank].to(tensor.device) for rank in self.worker_mesh.data.ranks]

    def all_reduce(self, tensor: Any, op: str = "sum", *, differentiable: bool = False) -> Tensor:
        """Combine the workers' tensors element by element.

        Args:
            tensor: A tensor or a number, of one shape on all workers. It is left unchanged.
            op: `"sum"`, `"mean"`, `"max"` or `"min"`.
            differentiable: Whether gradients flow back to every worker's `tensor`. The backward
                pass is then a collective too.

        Returns:
            The result as a new tensor, the same on every worker.

        Raises:
            ConfigurationError: `op` is unknown, or is a differentiable maximum or minimum.
        """
        if op not in OPERATIONS:
            raise unknown_name("reduction", op, OPERATIONS)
        if not differentiable:
            result = self._reduced(torch.as_tensor(tensor), op, self.worker_mesh.data)
        elif op in ("sum", "mean"):
            result = _Sum.apply(tensor, self)
        else:
            raise ConfigurationError(f"Only sum and mean are differentiable, not {op}.")
        return result / self.worker_mesh.data_size if op == "mean" else result

    def all_gather(self, tensor: Tensor, differentiable: bool = False) -> Tensor:
        """Join the workers' tensors along the first dimension.

        Args:
            tensor: This worker's rows. Their number may differ between workers, and a filler
                micro-batch adds none. A scalar counts as one row.
            differentiable: Whether each row receives the gradients that all workers' losses give
                it, as a contrastive loss needs. The backward pass is then a collective too.

        Returns:
            All rows in rank order, on every worker.

        Raises:
            WorkerMismatchError: The size of a row differs between workers.
        """
        rows = torch.atleast_1d(tensor if differentiable else tensor.detach())
        if (group := self.worker_mesh.data).size == 1:
            return rows.clone()
        rows = rows[:0] if self.is_filler else rows
        shapes = torch.zeros(self.job.world_size, 2, dtype=torch.int64)
        shapes[self.job.rank] = torch.tensor([len(rows), rows.shape[1:].numel()])
        counts, widths = self.sum_in_place(shapes)[list(group.ranks)].T.tolist()
        if len(set(widths)) > 1:
            raise WorkerMismatchError(
                f"all_gather got rows of {widths} elements from the workers. Only the first "
                "dimension may differ: pad the others, or use allgather_obj."
            )
        return _Gather.apply(rows, self, counts)

    def sum_in_place(self, tensor: Tensor) -> Tensor:
        """Overwrite a tensor with its sum over the workers. This is the cheapest collective.

        Args:
            tensor: A contiguous CPU tensor, of one shape on all workers.

        Returns:
            The same tensor.
        """
        if self.job.world_size > 2 and tensor.numel() <= _FEW_NUMBERS:
            # gloo's all-reduce goes round a ring twice, one worker after another.
            control, job = self._control(), self.job
            with job.as_one_collective():
                butterfly.all_reduce(tensor, control, job.rank, job.world_size)
        elif self.is_distributed:
            self._control().allreduce([tensor]).wait()
        return tensor

    def broadcast_in_place(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite tensors with the main worker's.

        Args:
            tensors: Tensors on any device, of the same shapes and in the same order on all workers.
        """
        if not self.is_distributed:
            return
        for tensor in tensors:
            wire, transport = self._route(tensor.detach())
            transport.broadcast(_as_bytes(wire))
            if wire.data_ptr() != tensor.data_ptr() and not self.is_main_worker:
                tensor.detach().copy_(wire)

    def long_task(self) -> contextlib.AbstractContextManager[None]:
        """Mark work that may keep the other workers waiting for long. This is not a collective.

        Returns:
            A context manager. While any worker is inside it, `worker_timeout` does not run.
        """
        return self.job.watchdog.long_task()

    @contextlib.contextmanager
    def main_worker_first(self) -> Iterator[bool]:
        """Run a `with` block on the main worker first and then on the rest, as a download needs.

        The block may take any time.

        Yields:
            Whether this is the main worker.

        Raises:
            WorkerError: On the other workers, if the block raised on the main one.
        """
        with self.long_task():
            if not self.is_main_worker:
                if failure := self.broadcast_obj(""):
                    raise WorkerError(f"Worker 0 failed in main_worker_first with {failure}")
                yield False
                return
            try:
                yield True
            except Exception as error:
                self.broadcast_obj(f"{type(error).__name__}: {error}")
                raise
            self.broadcast_obj("")

    def _reduced(self, tensor: Tensor, op: str = "sum", group: Group | None = None) -> Tensor:
        """Over a group of the mesh, or else over all workers. So are the two below."""
        own = tensor.detach().clone(memory_format=torch.contiguous_format)
        if (group.size if group else self.job.world_size) == 1:
            return own
        wire, transport = self._route(own, group)
        return transport.reduce(wire, op).to(tensor.device)

    def _gathered(self, rows: Tensor, counts: list[int], group: Group | None = None) -> Tensor:
        padded = rows.new_zeros(max(counts), *rows.shape[1:])
        padded[: len(rows)] = rows
        wire, transport = self._route(padded, group)
        if not wire.numel():
            return rows.new_zeros(sum(counts), *rows.shape[1:])
        parts = transport.gather(_as_bytes(wire)).view(wire.dtype).view(len(counts), *wire.shape)
        return torch.cat([part[:n] for part, n in zip(parts, counts, strict=True)]).to(rows.device)

    def _route(self, tensor: Tensor, group: Group | None = None) -> tuple[Tensor, Transport]:
        control = self._control()
        if group and group.size < self.job.world_size:
            carrier = self.job.process_group(group, on_cpu=tensor.is_cpu)
            return tensor.contiguous(), GroupTransport(carrier)
        if tensor.device.type in ACCELERATORS and (transport := self._device_transport()):
            return tensor.contiguous(), transport
        return tensor.cpu().contiguous(), GroupTransport(control)

    def _device_transport(self) -> Transport | None:
        """What carries GPU tensors. Without one they go through the CPU."""
        return GroupTransport(None)

    def _control(self) -> Any:
        """The group for a collective that is about to begin."""
        self.job.lockstep.about_to("exchange values outside the model")
        return self.job.control

    def _check_rank(self, rank: int) -> None:
        if not 0 <= rank < self.job.world_size:
            raise ConfigurationError(f"There is no worker {rank} among {self.job.world_size}.")


def _as_bytes(tensor: Tensor) -> Tensor:
    # Every backend can move bytes, which is not true of every dtype.
    return tensor.reshape(-1).view(torch.uint8)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, peers: Collectives) -> Tensor:
        ctx.peers = peers
        return peers._reduced(tensor, group=peers.worker_mesh.data)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Through apply, so that a gradient penalty can differentiate it again.
        return _Sum.apply(_silenced(gradient, ctx.peers), ctx.peers), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, peers: Collectives, counts: list[int]) -> Tensor:
        group = peers.worker_mesh.data
        ctx.peers, ctx.start, ctx.count = peers, sum(counts[: group.index]), len(rows)
        return peers._gathered(rows, counts, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        total = _Sum.apply(_silenced(gradient, ctx.peers), ctx.peers)
        return total[ctx.start : ctx.start + ctx.count], None, None


def _silenced(gradient: Tensor, peers: Collectives) -> Tensor:
    """A filler's loss is scaled by 0, but 0 times NaN would still reach the other workers."""
    return without_nan(gradient) if peers.is_filler else gradient
