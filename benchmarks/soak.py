"""Hard use of a real `serve run`: python -m benchmarks.soak [PART ...]

Each part starts its own server and prints its figures as Markdown. The exit status is 1 if a condition fails.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import soak_heavy, soak_leak, soak_mixed, soak_overload
from benchmarks.soak_common import print_table


def main() -> int:
    parts = {
        "mixed": lambda folder: soak_mixed.run(folder, options.minutes),
        "heavy": lambda folder: soak_heavy.run(folder, options.only),
        "overload": lambda folder: soak_overload.run(),
        "leak": lambda folder: soak_leak.run(folder, options.requests),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)} (default: all)")
    parser.add_argument("--minutes", type=float, default=3, help="of traffic in `mixed` (default: %(default)s)")
    parser.add_argument("--only", default="", help="a regular expression for the requests of `heavy` to send")
    parser.add_argument("--requests", type=int, default=20_000, help="in `leak` (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part named {min(unknown)}")
    if not options.minutes >= 1:
        parser.error("--minutes must be at least 1, or no burst fits in a half")
    if options.requests < soak_leak.ROUNDS:
        parser.error(f"--requests must be at least {soak_leak.ROUNDS}")
    holds = True
    for part in options.parts or parts:
        print(f"### {part}\n", flush=True)
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            conditions = parts[part](Path(scratch))
        print_table(["Condition", "Holds"], [[name, "yes" if held else "**no**"] for name, held in conditions.items()])
        print(f"`{part}` took {time.monotonic() - start:.0f} s.", file=sys.stderr)
        holds &= all(conditions.values())
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
