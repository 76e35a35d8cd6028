"""A server under more load than it can take, and under clients that hog it."""

import argparse

from benchmarks.overload import cores, goodput, hogging

PARTS = {
    "goodput": goodput.run,
    "cores": cores.run,
    "hogs": hogging.run_hogs,
    "tiny-elements": hogging.run_tiny_elements,
    "vanishing": hogging.run_vanishing,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, default="goodput")
    parser.add_argument("--transport", choices=["auto", "native", "grpcio"], default="auto")
    parser.add_argument("--quick", action="store_true", help="a rehearsal, short and small")
    options = parser.parse_args()
    PARTS[options.part](options.transport, options.quick)


if __name__ == "__main__":
    main()
