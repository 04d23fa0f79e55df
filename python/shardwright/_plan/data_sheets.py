"""What the makers of GPUs state about them."""

from typing import NamedTuple


class DataSheet(NamedTuple):
    preset: str
    """The nearest one."""
    fp32_flops_per_second: float
    bf16_flops_per_second: float
    """Without sparsity, and with sums in fp32."""


# By a part of the device's name. The first that matches counts.
_SHEETS = {
    "a100": DataSheet("a100-80gb", 19.5e12, 312e12),
    "h100pcie": DataSheet("h100", 51e12, 756e12),
    "h100nvl": DataSheet("h100", 60e12, 835e12),
    "h100": DataSheet("h100", 67e12, 989e12),
    "h200": DataSheet("h200", 67e12, 989e12),
    "gb200": DataSheet("gb200", 80e12, 2500e12),
    "b200": DataSheet("b200", 75e12, 2250e12),
    "l40s": DataSheet("l40s", 91.6e12, 362e12),
    "rtx4090": DataSheet("rtx4090", 82.6e12, 165e12),
    "mi300x": DataSheet("mi300x", 163e12, 1307e12),
}


def data_sheet_of(device_name: str) -> DataSheet | None:
    name = device_name.lower().replace(" ", "")
    return next((sheet for part, sheet in _SHEETS.items() if part in name), None)


def peak_flops_of(device_name: str, in_bf16: bool) -> float | None:
    if (sheet := data_sheet_of(device_name)) is None:
        return None
    return sheet.bf16_flops_per_second if in_bf16 else sheet.fp32_flops_per_second
