"""Plants faults in PTX, for the tests to find. Usage: mutate.py IN.ptx OUT.ptx

Each fault has a number, and takes the place of its instruction only while %envreg0 holds that
number. So one translation serves for all. A comment gives each one's number and kind.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path


def faults_of(instruction: str) -> Iterator[tuple[str, list[str]]]:
    """Kinds of fault, each with what runs in place of the instruction."""
    if instruction == "bar.sync 0":
        yield "no barrier", []
        yield "one thread leaves", ["setp.eq.u32 %last, %tid.x, 255", "@%last ret", instruction]
    if match := re.fullmatch(r"st\.global\S*\.v4\.(\w32) \[(\S+)\], \{(.*)\}", instruction):
        kind, base, words = match[1], match[2], match[3].split(",")
        narrow = [f"st.global.{kind} [{base}+{4 * i}], {word}" for i, word in enumerate(words)]
        yield "narrow store", narrow
        yield "misaligned store", [instruction.replace("]", "+4]")]
        yield "stray store", [instruction.replace("]", f"+{2**40}]")]
    if match := re.fullmatch(r"sqrt\.rn\.f32 (.*)", instruction):
        yield "approximate root", [f"sqrt.approx.f32 {match[1]}"]
    if match := re.fullmatch(r"sqrt\.rn\.f32 (\S+), \S+", instruction):
        yield "last bit of a root", [instruction, f"xor.b32 {match[1]}, {match[1]}, 1"]


def mutate(ptx: str) -> Iterator[str]:
    number = 0
    for line in ptx.splitlines():
        faults = list(faults_of(" ".join(line.split()).removesuffix(";")))
        end = f"$end_{number}"
        for kind, instead in faults:
            number += 1
            yield f"// mutant {number}: {kind}"
            yield f"setp.ne.u32 %spared, %envreg0, {number}; @%spared bra $spared_{number};"
            yield from (f"{instruction};" for instruction in instead)
            yield f"bra {end};\n$spared_{number}:"
        yield line
        if faults:
            yield f"{end}:"
        if line == "{":
            yield ".reg .pred %spared; .reg .pred %last;"


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    target.write_text("\n".join(mutate(source.read_text())) + "\n")
