"""Accelerator detection that does not import JAX."""

import os
from pathlib import Path

_PCI_DIRECTORY = Path("/sys/bus/pci/devices")
_GOOGLE_PCI_VENDOR = 0x1AE0
# The TPUs that JAX recognizes. Google's disks, network cards and displays have the same vendor.
_TPU_PCI_DEVICES = 0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76, 0x7C, 0x83


def has_tpu() -> bool:
    return any(
        int((device / "vendor").read_text(), 16) == _GOOGLE_PCI_VENDOR
        and int((device / "device").read_text(), 16) in _TPU_PCI_DEVICES
        for device in _PCI_DIRECTORY.glob("*")
    )


def has_gpu() -> bool:
    is_disabled = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_disabled and any(Path("/dev").glob("nvidia[0-9]*"))
