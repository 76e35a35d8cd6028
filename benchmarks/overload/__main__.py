"""A server under more load than it can take."""

import argparse

from benchmarks.overload import cores, goodput

PARTS = {"goodput": goodput.run, "cores": cores.run}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, default="goodput")
    parser.add_argument("--transport", choices=["auto", "native", "grpcio"], default="auto")
    parser.add_argument("--quick", action="store_true", help="a rehearsal, short and small")
    options = parser.parse_args()
    PARTS[options.part](options.transport, options.quick)


if __name__ == "__main__":
    main()
