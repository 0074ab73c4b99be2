"""`python -m mlower check train.py`: finds a PyTorch program's device faults, with no GPU."""

import argparse
import os
import sys


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, not {text!r}")
    return int(text)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m mlower")
    check = parser.add_subparsers(required=True, dest="command").add_parser(
        "check", help="run a PyTorch script with pretend GPUs, and report its device faults"
    )
    check.add_argument(
        "--steps", type=_count, default=2, metavar="N", help="optimizer steps to run (default 2)"
    )
    check.add_argument("script")
    check.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    options = parser.parse_args(argv)
    if not os.path.isfile(options.script):
        check.error(f"there is no file {options.script!r}")
    if options.script.endswith(".json"):
        check.error("this checks Python scripts; for a description, run `mlower check`")

    from mlower.devices.command import check_script  # PyTorch takes seconds to import

    return check_script(options.script, options.arguments, options.steps)


if __name__ == "__main__":
    sys.exit(main())
