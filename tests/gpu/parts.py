"""What the check runs, in parts that each fit in a few minutes."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from suites import HERE, Native, Python, Suite

NAMES = (
    "first",
    "native",
    "pytorch",
    "delays",
    "ranks",
    "jobs",
    "timings",
    "routes",
    "memory",
    "adopted",
    "reflow",
)

#: A missing wait shows when one side of it is held up.
_DELAYS = {
    "engine's streams delayed": {"OVERSPILL_STREAM_DELAY_US": "200"},
    "trainer's stream delayed": {"OVERSPILL_TEST_TRAINER_DELAY_US": "200"},
}

#: Every other file of tests runs. These need the network or the checkout, or no device.
_LEFT_OUT = {"docs", "examples", "files", "gpu_check", "pretrained", "private"}
_LEFT_OUT |= {"bench", "chat_templates", "data", "imports", "version"}
_LEFT_OUT |= {"diffusers", "lockstep_model_types", "model_types", "release_1_runs"}
_LEFT_OUT |= {"data_commands", "layouts", "release_2_runs", "trackers", "train_model_types"}
#: These spend their time starting processes, and jobs/ does what they do on a GPU.
_LEFT_OUT |= {"planning_commands", "resume_command"}
#: These check the source with scripts that are not packed.
_LEFT_OUT |= {"cpp_layers", "python_layers", "finding_nvcc"}
#: This needs bitsandbytes, so it has a suite and a verdict of its own.
_LEFT_OUT |= {"quantized"}
#: This plans for simulated machines, and profiles the CPU.
_LEFT_OUT |= {"long_sequences"}
#: Delays would add minutes to these, and little evidence.
_UNDELAYED = {"device", "interrupts", "loading", "machine", "refusals", "train_command"}
_UNDELAYED |= {"exports", "fine_tuning", "keeping_runs", "lightning", "units"}
_UNDELAYED |= {"lockstep_runs", "lockstep_trainers"}
_UNDELAYED |= {"algorithms", "stock_saving", "stock_scripts"}

#: By name. One that slips through only runs in another part.
_SEVERAL_RANKS = "2ranks or 3ranks or two_ranks or three_ranks or test_ranks.py"
#: For a rehearsal, which should be short.
_QUICK = "not (ctrl_c or sequences or processes or forked or train_command or trainer or every_)"

#: The shortest of `Routes.*`. The part "native" runs them all.
_SHARED_UPDATE = "*Routes.HostAndDeviceShare*"

LIKELIEST = ("every_placement", "tied_weights", "side_output", "autocast", "triton", "recurrent")
LIKELIEST += ("moved_activations", "wherever_they_live")

#: By what they save memory with: the suites in C++, the file in Python, and what that needs.
SAVINGS = {
    "compact moments": ("Moments", "moments", []),
    "activation offload": ("Activations", "activations", []),
    "QLoRA": ("FrozenBytes", "quantized", ["bitsandbytes", "peft"]),
}


def _files(leaving: set[str]) -> list[Path]:
    files = sorted((HERE.parent / "python").rglob("test_*.py"))
    return [file for file in files if file.stem.removeprefix("test_") not in leaving]


def parts(program: Path, libraries: Sequence[Path], gpus: int) -> dict[str, list[Suite]]:
    """With no GPU they are a rehearsal, which takes a sample of the tests."""
    kind = "Gpu" if gpus else "Cpu"
    one_rank = f"not ({_SEVERAL_RANKS})"
    both_delays = {name: value for delay in _DELAYS.values() for name, value in delay.items()}

    def native(name: str, groups: Sequence[str], variables: dict[str, str]) -> Native:
        patterns = [
            f"{group}/{kind}"
            for group in (groups if gpus else ["*Contract.*", "*.Gives*", _SHARED_UPDATE])
        ]
        return Native(name, program, patterns, libraries, variables)

    def python(name: str, leaving: set[str], choice: str, variables: dict[str, str]) -> Python:
        return Python(name, _files(_LEFT_OUT | leaving), choice, variables, sample=not gpus)

    def jobs(name: str, *files: str, choice: str = "") -> Python:
        return Python(name, [HERE / f"jobs/test_{file}.py" for file in files], choice)

    def feature(name: str, group: str, file: str, needs: Sequence[str]) -> list[Suite]:
        files = list((HERE.parent / "python").rglob(f"test_{file}.py"))
        return [
            Native(f"{name}, C++", program, [f"*/{group}*.*/{kind}"], libraries, both_delays),
            Python(f"{name}, PyTorch", files, variables=both_delays, sample=not gpus, needs=needs),
        ]

    example = jobs("the C++ example beside the CPU's result", "example")
    example.variables = {
        "OVERSPILL_CHECK_PROGRAMS": str(program.parent),
        "OVERSPILL_CHECK_LIBRARIES": ":".join(map(str, libraries)),
    }
    has_deepspeed = importlib.util.find_spec("deepspeed") is not None

    # What most of the rest builds on, and what has never met CUDA's libraries.
    likeliest = f"({' or '.join(LIKELIEST)}) and {one_rank}"
    first = [
        native(
            "C++ seams and kernels", ["*Contract.*", "*Kernel.*", "*Training.*", _SHARED_UPDATE], {}
        ),
        Python("PyTorch, all streams delayed", _files(_LEFT_OUT), likeliest, both_delays),
        jobs("losses beside PyTorch's", "losses", choice="all-nvme"),
        example,
    ]
    long_files = [f for f in _files(set()) if f.stem in ("test_slices", "test_row_attention")]
    several = _SEVERAL_RANKS if gpus else "test_ranks.py and lost or every_stage and 3ranks"
    ranks = python("PyTorch, and lost ranks", set(), several, {})
    if gpus == 2:  # Most tests take three ranks, and take two only when slow tests are asked for.
        ranks.marks = ""
    return {
        "first": first,
        "native": [native("C++", ["*"], {})]
        + [native(f"C++, {name}", ["*"], delay) for name, delay in _DELAYS.items()],
        "pytorch": [python("PyTorch", set(), one_rank if gpus else f"{one_rank} and {_QUICK}", {})],
        "delays": [
            python(f"PyTorch, {name}", _UNDELAYED, one_rank if gpus else "tied and 1ranks", delay)
            for name, delay in _DELAYS.items()
        ],
        "ranks": [] if gpus == 1 else [ranks],
        "jobs": [jobs("losses, and a resumed run", "losses", "resume")],
        "timings": [jobs("steps beside their predictions", "timings", choice="not route")],
        "routes": [
            jobs("updates on each route beside their predictions", "timings", choice="route")
        ],
        "memory": [suite for name, row in SAVINGS.items() for suite in feature(name, *row)]
        + [Python("long sequences", long_files, variables=both_delays, sample=not gpus)],
        "adopted": feature("adopted optimizers", "Optimizers", "adopt", []),
        "reflow": [jobs("steps beside DeepSpeed's Reflow", "reflow")] if has_deepspeed else [],
    }
