"""How often the doctor raises an alarm on simulated healthy runs, at their end and when watched step by step.

python benchmarks/doctor_false_alarms.py --runs 300
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from whyrl.doctor.diagnose import diagnose_run

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from simulated_runs import healthy_run

ALARMS = {
    "told to stop (`broken` or `stalled`)": {"broken", "stalled"},
    "any alarm (`at-risk` too)": {"broken", "stalled", "at-risk"},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--first-seed", type=int, default=2000, help="the rules were developed on seeds under 2000")
    options = parser.parse_args()

    at_end, watched, symptoms = Counter(), Counter(), Counter()
    for seed in range(options.first_seed, options.first_seed + options.runs):
        run = healthy_run(seed)
        diagnoses = [diagnose_run(run.until(step)) for step in run.signals["reward"].steps]
        for alarm, verdicts in ALARMS.items():
            at_end[alarm] += diagnoses[-1].verdict in verdicts
            watched[alarm] += any(diagnosis.verdict in verdicts for diagnosis in diagnoses)
        symptoms.update({f.id for diagnosis in diagnoses for f in diagnosis.findings if f.severity != "info"})

    print("| healthy runs | at the end | at any logged step |\n| --- | --- | --- |")
    for alarm in ALARMS:
        cells = [f"{count[alarm]} of {options.runs} ({count[alarm] / options.runs:.1%})" for count in (at_end, watched)]
        print(f"| {alarm} | {' | '.join(cells)} |")
    print("\nRuns with each false finding:", dict(symptoms.most_common()))


if __name__ == "__main__":
    main()
