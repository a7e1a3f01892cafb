"""The energy counters of a worker's device: NVML or ROCm SMI for a GPU, and RAPL for a CPU.

The two libraries come with the drivers, so they are called directly and nothing needs installing.
"""

import contextlib
import ctypes
import os
import socket
from collections.abc import Callable
from ctypes import byref, c_float, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

NVML, ROCM_SMI = "libnvidia-ml.so.1", "librocm_smi64.so"
POWERCAP = Path("/sys/class/powercap")


@dataclass
class Counter:
    """The joules that one device has used since this object was made."""

    name: str
    """The same on all the workers that share the device."""
    read: Callable[[], float]
    """Raises `OSError` if the counter cannot be read."""
    wraps_at: float = 0.0

    def __post_init__(self) -> None:
        self._last, self._joules = self.read(), 0.0

    def joules(self) -> float:
        """RAPL's counters wrap round within minutes, so ask more often than that."""
        now = self.read()
        self._joules += now - self._last if now >= self._last else now + self._left()
        self._last = now
        return self._joules

    def _left(self) -> float:
        return max(self.wraps_at - self._last, 0.0)


def counters_of(device: torch.device) -> list[Counter]:
    """Those that together cover the device, or none if any of them cannot be read."""
    with contextlib.suppress(OSError, AttributeError):  # No library, or one without the function.
        if device.type == "cpu":
            return rapl()
        card = torch.cuda.get_device_properties(device)
        return [rocm_smi(card) if torch.version.hip else nvml(card)]
    return []


def nvml(card: Any) -> Counter:
    """By its UUID, since NVML's own numbers ignore CUDA_VISIBLE_DEVICES."""
    library, handle, name = ctypes.CDLL(NVML), c_void_p(), f"GPU-{card.uuid}"
    _call(library.nvmlInit_v2)
    _call(library.nvmlDeviceGetHandleByUUID, name.encode(), byref(handle))

    def read() -> float:
        _call(library.nvmlDeviceGetTotalEnergyConsumption, handle, byref(millijoules := c_uint64()))
        return millijoules.value / 1e3

    return Counter(name, read)


def rocm_smi(card: Any) -> Counter:
    """By its PCI address, for the same reason."""
    own = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), "lib", ROCM_SMI)
    library = ctypes.CDLL(str(own) if own.exists() else ROCM_SMI)
    _call(library.rsmi_init, c_uint64(0))
    _call(library.rsmi_num_monitor_devices, byref(count := c_uint32()))
    wanted = card.pci_domain_id, card.pci_bus_id, card.pci_device_id
    for index in range(count.value):
        _call(library.rsmi_dev_pci_id_get, index, byref(pci := c_uint64()))
        if (pci.value >> 32, pci.value >> 8 & 0xFF, pci.value >> 3 & 0x1F) == wanted:
            break
    else:
        raise OSError("ROCm SMI does not list this GPU.")

    def read() -> float:
        ticks, microjoules, time = c_uint64(), c_float(), c_uint64()
        results = byref(ticks), byref(microjoules), byref(time)
        _call(library.rsmi_dev_energy_count_get, index, *results)
        return ticks.value * microjoules.value / 1e6

    return Counter(f"{socket.gethostname()} {wanted}", read)


def rapl() -> list[Counter]:
    """The packages and their memory. Every other zone is a part of these, or holds them."""

    def counter(zone: Path) -> Counter:
        def joules(file: str = "energy_uj") -> float:
            return int((zone / file).read_text()) / 1e6

        return Counter(f"{socket.gethostname()} {zone.name}", joules, joules("max_energy_range_uj"))

    zones = sorted(POWERCAP.glob("intel-rapl:*"))  # AMD's have that name too.
    return [counter(z) for z in zones if (z / "name").read_text().startswith(("package", "dram"))]


def _call(function: Any, *arguments: Any) -> None:
    if status := function(*arguments):
        raise OSError(f"{function.__name__} returned {status}.")
