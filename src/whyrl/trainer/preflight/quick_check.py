"""The quick checks need no weights, so `whyrl train` runs them at every start. `whyrl check` runs `full_check.py`."""

from pathlib import Path

from whyrl.doctor.diagnosis import Finding
from whyrl.doctor.fixes import with_applicable_fixes
from whyrl.trainer.preflight.findings import gravest_first
from whyrl.trainer.preflight.inputs import check_inputs
from whyrl.trainer.preflight.rewards import probe_reward, require_working_reward
from whyrl.trainer.setup import RunSetup

QUICK_REFERENCES = 100  # Only this many of each set are parsed, since a formula takes milliseconds.


def quick(setup: RunSetup, out: Path) -> list[Finding]:
    """Check the reward, the data, the settings and the disk, and leave the global RNGs and the scorer as they were."""
    require_working_reward(setup)
    findings = gravest_first([*probe_reward(setup), *check_inputs(setup, out, QUICK_REFERENCES)])
    return with_applicable_fixes(findings, setup.recipe.flat())
