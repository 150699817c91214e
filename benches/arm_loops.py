"""Finds prefill's matrix loops in an AArch64 binary, and fails if one of them spills.

With --mca it also prints llvm-mca's estimate of their cycles, as the table in docs/cpu.md.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

# Multiply-adds in one instruction.
WORK = {"fmla": 4, "bfmmla": 16, "sdot": 16, "smmla": 32}
# Each matrix instruction, and the one that it replaces.
REPLACES = {"bfmmla": "fmla", "smmla": "sdot"}
CORES = ["cortex-a510", "cortex-a710", "cortex-x4", "neoverse-v1", "neoverse-v2"]
ITERATIONS = 200


@dataclass
class Loop:
    """A straight run of instructions that branches back to its start, less that branch."""

    lines: list[str]

    def __post_init__(self) -> None:
        self.mnemonics = Counter(line.split()[0] for line in self.lines)
        self.instruction = max(WORK, key=lambda name: self.mnemonics[name])
        self.work = WORK[self.instruction] * self.mnemonics[self.instruction]
        self.sums = len(
            {line.split()[1] for line in self.lines if line.startswith(self.instruction)}
        )

    def spills(self) -> bool:
        """The loops store nothing, and read their operands through pointers other than sp."""
        return any(line.startswith("st") or "[sp" in line for line in self.lines)

    def only_multiplies(self) -> bool:
        """Tells prefill's register tile from the loops that also widen, convert or prefetch."""
        plain = ("ld", "add", "sub", "cmp", "mov", "dup", "zip", self.instruction)
        return all(line.startswith(plain) for line in self.lines)

    def cycles_per_kilo(self, mca: str, core: str) -> float:
        """The estimated cycles for 1024 multiply-adds."""
        command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
        report = subprocess.check_output(command, input="\n".join(self.lines), text=True)
        return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS / self.work * 1024


def innermost_loops(binary: str) -> Iterator[Loop]:
    command = ["aarch64-linux-gnu-objdump", "--disassemble", "--no-show-raw-insn", binary]
    listing = subprocess.check_output(command, text=True)
    block: dict[str, str] = {}
    for address, line in re.findall(r"^ *([0-9a-f]+):\t(.*?)(?:\s*//.*)?$", listing, re.MULTILINE):
        if not re.match(r"(b|bl|blr|br|ret|b\.\w+|[ct]bn?z)\b", line):
            block[address] = line
            continue
        target = re.search(r"([0-9a-f]+) <", line)
        if target and target[1] in block:
            yield Loop(list(block.values())[list(block).index(target[1]) :])
        block = {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--mca", help="the llvm-mca to run, of version 19 or later")
    arguments = parser.parse_args()
    loops = [loop for loop in innermost_loops(arguments.binary) if loop.work]

    for instruction in REPLACES:
        found = [loop for loop in loops if loop.instruction == instruction]
        if len(found) < 4:
            sys.exit(
                f"There are {len(found)} {instruction} loops; expected one for each of 4 tiles."
            )
        for loop in filter(Loop.spills, found):
            sys.exit("This loop spills:\n" + "\n".join(loop.lines))
        print(f"None of the {len(found)} {instruction} loops spills.")
    if not arguments.mca:
        return

    def cycles(instruction: str, core: str) -> float:
        """Of the best tile with 16 sums: the sizes that a long prefill runs."""
        tiles = (loop for loop in loops if loop.instruction == instruction and loop.sums == 16)
        return min(
            loop.cycles_per_kilo(arguments.mca, core) for loop in tiles if loop.only_multiplies()
        )

    print(
        "\n| Core | "
        + " | ".join(f"`{old}` | `{new}` | Ratio" for new, old in REPLACES.items())
        + " |"
    )
    print("|---|" + "--:|" * 3 * len(REPLACES))
    for core in CORES:
        pairs = [(cycles(old, core), cycles(new, core)) for new, old in REPLACES.items()]
        print(
            f"| {core} | "
            + " | ".join(f"{old:.1f} | {new:.1f} | {old / new:.1f}" for old, new in pairs)
            + " |"
        )


if __name__ == "__main__":
    main()
