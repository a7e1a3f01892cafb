"""Write a checkpoint to the workers' own disks, and queue it for upload."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from itw.checkpoint.frozen import FrozenFiles, Plan
from itw.checkpoint.remote.outbox import Outbox
from itw.checkpoint.remote.uploading import MainUploader, News, Staged, Uploader
from itw.checkpoint.writing import Contents, Writer, commit
from itw.strategies.collectives import Collectives
from itw.strategies.shards import Shard


class StoredFrozenFiles(FrozenFiles):
    """A store has one copy of each file for the whole run, and each upload checks it."""

    def __init__(self, peers: Collectives, news: News) -> None:
        super().__init__(peers)
        self._news = news

    def plan(self, folder: Path, frozen: Mapping[str, Shard], *, verify: bool) -> Plan:
        while self._news.damaged:
            self.damaged.update([self._news.damaged.popitem()])
        return super().plan(folder, frozen, verify=True)

    def _find(self, name: str, verify: bool) -> Path | None:
        return None if name in self.damaged else Path(name)

    def _link(self, files: list[Path], folder: Path) -> bool:
        return True


class StagingWriter(Writer):
    outbox: Outbox
    uploader: Uploader

    def __init__(self, peers: Collectives, news: News) -> None:
        super().__init__(peers, keep=None)
        self.frozen = StoredFrozenFiles(peers, news)
        self._staged: Staged | None = None

    def _run(self, target: Path, contents: Contents, plan: Plan, writers: int) -> None:
        self._staged = None
        super()._run(target, contents, plan, writers)
        if isinstance(self.uploader, MainUploader):
            self.uploader.add(target.name, self._staged, self.frozen.damaged.copy())
        if self._staged:
            self.frozen.damaged.clear()

    def _write_shard(self, folder: Path, contents: Contents, plan: Plan) -> dict[str, Any]:
        receipt = super()._write_shard(folder, contents, plan)
        self.outbox.share(folder, list(receipt.get("sums", ())))
        return receipt

    def _complete(
        self, target: Path, plan: Plan, history: dict[str, str], receipts: list[dict[str, Any]]
    ) -> None:
        manifest, sums = self._describe(target, plan, receipts)
        commit(target, manifest, history, dict(sums), here=[])
        self.frozen.remember(target, manifest["tensors"], sums, ())
        self._staged = Staged(target.name, len(receipts), sums)
