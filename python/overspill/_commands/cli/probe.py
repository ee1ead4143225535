"""`overspill probe`."""

from __future__ import annotations

import sys
import textwrap

from overspill import _core
from overspill._commands.cli.table import table
from overspill._commands.jobs.options import ProbeOptions
from overspill._commands.planning.machine import measure
from overspill._library.api.settings import config_of


def run(options: ProbeOptions) -> int:
    config = config_of(options.settings)
    machine, checks = measure(config, quick=False)
    size = _core.format_size
    rows = [
        ["Adam", f"{machine.adam_parameters_per_second / 1e9:.3g} G bf16 parameters/s"],
        ["RAM", f"{size(machine.host_memory)} free, {size(int(machine.host_bandwidth))}/s"],
        ["GPUs", f"{machine.gpus}, each with {size(machine.device_memory)} free"],
        ["matrix products", f"{machine.device_tflops:.3g} TFLOP/s"],
        ["copies to the device", f"{size(int(machine.pcie_bandwidth))}/s"],
        ["drives", "not measured: name a directory on each in --nvme-dirs"],
    ]
    if machine.gpus == 0:
        rows[2][1] = "none, so the CPU is the device"
    if machine.nvme_capacity:
        rates = f"read {size(int(machine.nvme_read))}/s, write {size(int(machine.nvme_write))}/s"
        rows[-1][1] = f"{size(machine.nvme_capacity)} free, {rates}"
    if machine.gpus > 1:
        rows.append(["between GPUs", f"{size(int(machine.fabric_bandwidth))}/s"])
    findings = "\n".join(
        textwrap.fill(
            f"{'ok' if fine else 'MIND':<6}{name:<12}{text}", 100, subsequent_indent=" " * 18
        )
        for name, fine, text in checks
    )
    if options.json:
        print(findings, file=sys.stderr)
        print(machine.to_json())
    else:
        print(f"{table(rows, left=2)}\n\n{findings}")
    return 0
