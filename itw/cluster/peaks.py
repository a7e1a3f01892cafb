"""How fast a GPU can multiply matrices, by its maker's figures for dense ones."""

import re

import torch

# TFLOP/s in 16 bits, and in fp32 with TF32 where there is that. The first match counts.
_TFLOPS = {
    "GB200": (2500, 1250),
    "B200": (2250, 1125),
    "H[12]00 NVL": (835, 418),
    "H100 PCIe": (756, 378),
    "G?H[12]00": (989, 495),
    "A100": (312, 156),
    "A40": (150, 75),
    "L40S": (362, 183),
    "L4": (121, 60),
    "V100-SXM[23]": (125, 15.7),
    "V100-PCIE": (112, 14),
    "T4": (65, 8.1),
    "MI3(00|25)X": (1307, 654),
    "MI250X": (191.5, 47.9),  # Each of its two dies is a device.
}


def peak_tflops(device: torch.device, precision: str) -> float | None:
    """None for a CPU, and for a GPU that is not in the table."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return peak_by_name(name, precision)


def peak_by_name(name: str, precision: str) -> float | None:
    rates = next((r for model, r in _TFLOPS.items() if re.search(rf"\b{model}\b", name)), None)
    is_a_slice = "MIG" in name
    return None if rates is None or is_a_slice else rates[precision == "fp32"]
