"""Opens the tiers that outlive the process, as the settings ask."""

from trunkline.messages import EngineInfo
from trunkline.runner.runner import Runner
from trunkline.settings import Settings
from trunkline.tiers.disk.folder import DiskFolder
from trunkline.tiers.disk.tier import DiskTier
from trunkline.tiers.finite import FiniteCheck
from trunkline.tiers.interface import KvAccess, Storage
from trunkline.tiers.layered import LayeredStorage
from trunkline.tiers.shared.connection import StoreConnection
from trunkline.tiers.shared.flush_record import FlushRecord
from trunkline.tiers.shared.store import SharedStore
from trunkline.tiers.shared.sync import ReplicaSync
from trunkline.tiers.shared.tier import SharedTier


def open_storage(
    settings: Settings, fingerprint: bytes, info: EngineInfo, kv: KvAccess, runner: Runner
) -> tuple[Storage | None, ReplicaSync | None]:
    disk, record, finite = None, None, FiniteCheck(runner)
    if settings.disk_cache is not None:
        size = settings.disk_cache_size
        disk = DiskTier(
            settings.disk_cache,
            size,
            fingerprint,
            kv,
            info.checkpoint_tokens,
            finite,
            len(settings.tenants()),
        )
        record = DiskFolder(settings.disk_cache).flush_record
    if settings.shared_cache is None:
        return disk, None
    store = SharedStore(StoreConnection(settings.shared_cache), fingerprint, kv, info.checkpoint_tokens)
    sync = ReplicaSync(store, settings.tenants(), info.max_model_len, FlushRecord(record))
    return LayeredStorage(disk, SharedTier(sync, finite)), sync
