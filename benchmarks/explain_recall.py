"""How often `whyrl explain` has a right entry first, and in its top five.

python benchmarks/explain_recall.py [CASES.jsonl] [--misses]

A case is a line with `symptom` and `answers`. The default cases were written and labelled by a model, most from the
public threads that they cite. The search was developed on them, so they overstate its accuracy.
"""

import argparse
import json
from pathlib import Path

from whyrl.doctor.catalogue.search import explain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="?", type=Path, default=Path(__file__).with_name("explain_cases.jsonl"))
    parser.add_argument("--misses", action="store_true", help="print each case whose first entry is not right")
    arguments = parser.parse_args()

    cases = [json.loads(line) for line in arguments.cases.read_text(encoding="utf-8").splitlines() if line.strip()]
    first = top_five = 0
    for case in cases:
        found = [match.id for match in explain(case["symptom"])]
        right = [id in case["answers"] for id in found]
        first += any(right[:1])
        top_five += any(right[:5])
        if arguments.misses and not any(right[:1]):
            print(f"{'late' if any(right) else 'MISS'}  {case['symptom']}\n      wanted {case['answers']}, got {found}")
    print(f"first: {first}/{len(cases)}   top five: {top_five}/{len(cases)}")


if __name__ == "__main__":
    main()
