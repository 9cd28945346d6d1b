"""Train runs with planted reward quirks and sound runs, or score `whyrl audit` on them. Run this from `benchmarks/`.

python -m quirks generate FOLDER [--sealed]
python -m quirks score FOLDER [--sealed]

Without --sealed, both use the development runs.
"""

import argparse
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("generate", "score"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sealed", action="store_true")
    args = parser.parse_args()
    name = "sealed" if args.sealed else "development"
    if args.command == "generate":
        from quirks.generate import generate

        generate(args.folder.resolve(), name)
    else:
        from quirks.score import report

        print(*report(args.folder, name), sep="\n")


if __name__ == "__main__":
    main()
