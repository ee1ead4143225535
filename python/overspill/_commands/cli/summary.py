"""The table of memory and traffic that ends a run."""

from __future__ import annotations

from overspill._commands.planning.resident import peak_resident_bytes
from overspill._core import format_size
from overspill._library.api.engine import Engine


def summarise(engine: Engine) -> str:
    """Every rank calls it."""
    stats = engine.stats()
    written = {
        "device": stats["to_device_bytes"],
        "host": stats["from_device_bytes"] + stats["nvme_read_bytes"],
        "nvme": stats["nvme_written_bytes"],
    }
    read = {
        "device": stats["from_device_bytes"],
        "host": stats["to_device_bytes"] + stats["nvme_written_bytes"],
        "nvme": stats["nvme_read_bytes"],
    }
    row = "{:<8}{:>11}{:>11}{:>11}{:>11}".format
    lines = [row("per rank", "state", "peak", "moved in", "moved out")]
    for tier, peak in stats["peak_bytes"].items():
        sizes = (engine.plan.state_bytes[tier], peak, written[tier], read[tier])
        lines.append(row(tier, *map(format_size, sizes)))
    resident = round(engine.mean(peak_resident_bytes()) * engine.world_size)
    ranks = f", all {engine.world_size} ranks together" * (engine.world_size > 1)
    lines.append(f"Peak resident memory: {format_size(resident)}{ranks}.")
    if engine.world_size > 1:
        lines.append(f"Sent to other ranks: {format_size(stats['collective_bytes'])} from each.")
    lines.append(
        f"Disk I/O: {stats['io_backend']}. Adam: {stats['simd']}, "
        f"{stats['updates_in_backward']} unit updates inside backward. "
        f"Skipped steps: {stats['skipped_steps']}."
    )
    return "\n".join(lines)
