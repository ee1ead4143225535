"""What each PTX instruction computes, as a C++ expression.

`{a}`, `{b}` and `{c}` are the sources, in the type that ends the instruction's name. `{A}`, `{B}`
and `{C}` are their raw 64 bits. A result may have any bits above its width, since every read
drops those. thread.h has the functions.

Floating-point instructions are here only with `.rn`. Without it, ptxas may fuse them, and `.ftz`
and `.approx` give other bits than the host.
"""

from __future__ import annotations

import re

INTEGER = r"[usb](?:16|32|64)"
TYPE = r"(?:[usb](?:8|16|32|64)|f32|f64)"

#: By a pattern for the name. `\1` is its first group.
EXPRESSIONS = {
    rf"mov\.(?:{TYPE}|pred)": "{A}",
    r"cvta\.to\.global\.u64": "{A}",
    rf"selp\.{TYPE}": "{C} ? {A} : {B}",
    # Integers
    rf"add\.{INTEGER}": "{A} + {B}",
    rf"sub\.{INTEGER}": "{A} - {B}",
    rf"neg\.{INTEGER}": "-{A}",
    rf"mul\.lo\.{INTEGER}": "{A} * {B}",
    rf"mad\.lo\.{INTEGER}": "{A} * {B} + {C}",
    r"mul\.wide\.[us](?:16|32)": "u64({a}) * u64({b})",
    r"mul\.hi\.[us]32": "u64({a}) * u64({b}) >> 32",
    rf"min\.{INTEGER}": "{a} < {b} ? {a} : {b}",
    rf"max\.{INTEGER}": "{a} > {b} ? {a} : {b}",
    # Bits and predicates
    r"and\.(?:b16|b32|b64|pred)": "{A} & {B}",
    r"or\.(?:b16|b32|b64|pred)": "{A} | {B}",
    r"xor\.(?:b16|b32|b64|pred)": "{A} ^ {B}",
    r"not\.(?:b16|b32|b64)": "~{A}",
    r"not\.pred": "!{A}",
    r"shl\.(?:b16|b32|b64)": "shift_left({A}, u32({B}))",
    rf"shr\.{INTEGER}": "shift_right({a}, u32({B}))",
    r"bfe\.u32": "shift_right({a}, u8({B})) & ~shift_left(~u64(0), u8({C}))",
    r"prmt\.b32": "permute({a}, {b}, {c})",
    # Floats
    r"add\.rn\.f32": "rounded({a} + {b})",
    r"sub\.rn\.f32": "rounded({a} - {b})",
    r"mul\.rn\.f32": "rounded({a} * {b})",
    r"div\.rn\.f32": "rounded({a} / {b})",
    r"rcp\.rn\.f32": "rounded(1 / {a})",
    r"fma\.rn\.f32": "rounded(std::fma({a}, {b}, {c}))",
    r"sqrt\.rn\.f32": "rounded(std::sqrt({a}))",
    r"max\.f32": "rounded(std::fmax({a}, {b}))",
    r"abs\.f32": "std::fabs({a})",
    r"neg\.f32": "-{a}",
    # Comparisons. Those that end in u also hold for a NaN.
    rf"setp\.eq\.{TYPE}": "{a} == {b}",
    rf"setp\.ne\.{TYPE}": "{a} < {b} || {a} > {b}",
    rf"setp\.lt\.{TYPE}": "{a} < {b}",
    rf"setp\.le\.{TYPE}": "{a} <= {b}",
    rf"setp\.gt\.{TYPE}": "{a} > {b}",
    rf"setp\.ge\.{TYPE}": "{a} >= {b}",
    r"setp\.neu\.f32": "{a} != {b}",
    r"setp\.ltu\.f32": "!({a} >= {b})",
    r"setp\.leu\.f32": "!({a} > {b})",
    r"setp\.gtu\.f32": "!({a} <= {b})",
    r"setp\.geu\.f32": "!({a} < {b})",
    # Conversions
    r"cvt\.([us](?:8|16|32|64))\.[us](?:8|16|32|64)": r"\1({a})",
    r"cvt\.rn\.f32\.[us](?:8|16|32|64)": "f32({a})",
    r"cvt\.f64\.f32": "f64({a})",
    r"cvt\.rzi\.u32\.f32": "saturated({a})",
}


class UnknownError(Exception):
    """The translator has not been taught this form of instruction or operand."""


def expression(name: str, sources: list[str]) -> str:
    """`sources` are C++ expressions for their raw bits."""
    for pattern, template in EXPRESSIONS.items():
        if match := re.fullmatch(pattern, name):
            kind = name.rpartition(".")[2]
            raw = dict(zip("ABC", sources, strict=False))
            typed = {letter.lower(): f"as<{kind}>({bits})" for letter, bits in raw.items()}
            return match.expand(template).format(**raw, **typed)
    raise UnknownError(name)
