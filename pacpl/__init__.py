"""The PAC-PL accelerator's sources, and what simulates and measures them. See docs/pacpl.md."""

from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = (HERE / "rtl/qarma64.sv", HERE / "rtl/pacpl.sv")
