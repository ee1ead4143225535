"""Translates nvcc's PTX into C++. Usage: translate.py MODULE_NAME IN.ptx OUT.cpp

A kernel becomes a function that runs one thread up to its next barrier, and goes on from there
when it is called again. Registers are an array of 64-bit words, and labels are labels. Each line
of the output has its instruction beside it.
"""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from instructions import TYPE, UnknownError, expression

ENTRY = re.compile(
    r"\.entry (?P<name>\w+)\(\s*\.param \.align \d+ \.b8 (?P<argument>\w+)\[(?P<bytes>\d+)\]\s*\)"
    r"\s*\.maxntid (?P<threads>\d+)(?:, 1, 1)?\s*\{(?P<body>.*?)\n\}",
    re.S,
)
SPECIAL_REGISTERS = {
    "%tid.x": "t.index",
    "%ctaid.x": "t.block_x",
    "%ctaid.y": "t.block_y",
    "%nctaid.x": "t.grid_x",
    "%envreg0": "t.mutant",
}


def statements_of(body: str) -> Iterator[str]:
    """Labels, declarations and instructions, without the braces of inner scopes."""
    for statement in re.sub(r"(\$\w+:)", r"\1;", body).split(";"):
        if statement := " ".join(statement.lstrip("{} \t\n").split()):
            yield statement


def elements_of(operand: str) -> list[str]:
    """The registers of `{%r1, %r2}`, or the only one."""
    return [element.strip() for element in operand.strip("{}").split(",")]


class Kernel:
    def __init__(self, entry: re.Match[str]) -> None:
        self.entry = entry
        self.registers: dict[str, int] = {}
        #: Arguments and shared arrays, by their address in their own space.
        self.symbols = {entry["argument"]: 0}
        self.shared_bytes = 0
        self.barriers = 0
        self.unknown: list[str] = []
        self.lines = [f"  {self._line(s)}  // {s}" for s in statements_of(entry["body"])]

    def function(self) -> str:
        resumes = (f"  if (t.barrier == {n}) goto after_{n};" for n in range(1, self.barriers + 1))
        start = f"int run{self.entry['name']}(Thread& t, u64* r) {{"
        return "\n".join([start, *resumes, *self.lines, "  return kFinished;", "}"])

    def description(self) -> str:
        name, argument_bytes, threads = self.entry.group("name", "bytes", "threads")
        sizes = f"{len(self.registers)}, {argument_bytes}, {self.shared_bytes}, {threads}"
        return f'{{"{name}", run{name}, {sizes}}}'

    def _line(self, statement: str) -> str:
        guard = ""
        try:
            if match := re.fullmatch(r"@(!?)(\S+) (.*)", statement):
                guard, statement = f"if ({match[1]}{self._value(match[2])}) ", match[3]
            if statement.endswith(":"):
                return f"{self._label(statement)};"
            if statement.startswith("."):
                self._declare(statement)
                return ""
            return guard + self._instruction(statement)
        except UnknownError:
            self.unknown.append(statement)
            return f"{guard}unknown({json.dumps(statement)});"

    def _declare(self, statement: str) -> None:
        if match := re.fullmatch(r"\.reg \.\w+ (%?\w+)(?:<(\d+)>)?", statement):
            names = [f"{match[1]}{n}" for n in range(int(match[2]))] if match[2] else [match[1]]
            for name in names:
                self.registers.setdefault(name, len(self.registers))
        elif match := re.fullmatch(r"\.shared \.align (\d+) \.b8 (\w+)\[(\d+)\]", statement):
            start = self.shared_bytes + -self.shared_bytes % int(match[1])
            self.symbols[match[2]], self.shared_bytes = start, start + int(match[3])
        elif not statement.startswith(".pragma"):
            raise UnknownError(statement)

    def _instruction(self, statement: str) -> str:
        name, _, rest = statement.partition(" ")
        operands = re.findall(r"\{.*?\}|[^,\s]+", rest)
        if name == "ret":
            return "return kFinished;"
        if name in ("bra", "bra.uni"):
            return f"goto {self._label(operands[0])};"
        if statement == "bar.sync 0":
            self.barriers += 1
            return f"return {self.barriers}; after_{self.barriers}:;"
        access = rf"(ld|st)\.(param|global|shared)(?:\.wb|\.nc)?(?:\.v[24])?\.({TYPE})"
        if match := re.fullmatch(access, name):
            return self._access(*match.groups(), operands)
        if name in ("mov.b32", "mov.b64") and "{" in rest:
            return self._repack(int(name[-2:]), *map(elements_of, operands))
        if not operands:
            raise UnknownError(statement)
        result = expression(name, [self._value(source) for source in operands[1:]])
        return f"{self._register(operands[0])} = bits({result});"

    def _access(self, verb: str, space: str, kind: str, operands: list[str]) -> str:
        place, data = operands if verb == "st" else reversed(operands)
        base, _, offset = place.strip("[]").partition("+")
        address = f"{self._value(base)} + u64({offset or 0})"
        elements = list(enumerate(elements_of(data)))
        if verb == "st":
            moves = [f"write<{kind}>(p, {i}, {self._value(e)});" for i, e in elements]
        else:
            moves = [f"{self._register(e)} = read<{kind}>(p, {i});" for i, e in elements]
        use = "Use::Store" if verb == "st" else "Use::Load"
        reach = f"t.{space}({use}, {address}, {len(elements)} * sizeof({kind}))"
        return f"{{ std::byte* p = {reach}; {' '.join(moves)} }}"

    def _repack(self, width: int, targets: list[str], sources: list[str]) -> str:
        """Splits a register into narrower ones, or joins those, lowest bits first."""
        part = width // max(len(targets), len(sources))
        if len(sources) == 1:
            whole = self._value(sources[0])
            parts = (f"{self._register(t)} = {whole} >> {i * part};" for i, t in enumerate(targets))
            return f"{{ {' '.join(parts)} }}"
        parts = (f"u64(u{part}({self._value(s)})) << {i * part}" for i, s in enumerate(sources))
        return f"{self._register(targets[0])} = {' | '.join(parts)};"

    def _value(self, operand: str) -> str:
        if operand in SPECIAL_REGISTERS:
            return SPECIAL_REGISTERS[operand]
        if operand in self.symbols:
            return f"u64({self.symbols[operand]})"
        if re.fullmatch(r"0[fd][0-9A-F]+", operand):  # The bits of a float.
            return f"u64(0x{operand[2:]})"
        if re.fullmatch(r"-?(0|[1-9]\d*|0x[0-9A-Fa-f]+)U?", operand):
            return f"u64({operand.rstrip('U')}ULL)"
        return self._register(operand)

    def _register(self, name: str) -> str:
        if name not in self.registers:
            raise UnknownError(name)
        return f"r[{self.registers[name]}]"

    @staticmethod
    def _label(name: str) -> str:
        return name.lstrip("$")


def translate(module: str, ptx: str) -> str:
    ptx = re.sub(r"//.*", "", ptx)
    kernels = [Kernel(entry) for entry in ENTRY.finditer(ptx)]
    outside = re.sub(r"\.(version|target|address_size) \S+|\.visible", "", ENTRY.sub("", ptx))
    unknown = [statement for kernel in kernels for statement in kernel.unknown]
    unknown += outside.strip().splitlines()[:1]
    functions = "\n\n".join(kernel.function() for kernel in kernels)
    descriptions = ",\n     ".join(kernel.description() for kernel in kernels)
    return f"""#include "tests/ptx/thread.h"

namespace overspill::ptx {{
namespace {{

{functions}

const bool kAdded = add_module(
    {{"{module}",
    {{{descriptions}}},
    {{{", ".join(map(json.dumps, unknown))}}}}});

}}  // namespace
}}  // namespace overspill::ptx
"""


if __name__ == "__main__":
    module_name, source, target = sys.argv[1:]
    Path(target).write_text(translate(module_name, Path(source).read_text()))
