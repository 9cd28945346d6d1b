"""Whether a run can work, found out before it starts. `quick` needs no weights; `checkup.check` samples the model."""

from pathlib import Path

from whyrl.doctor.diagnosis import Finding
from whyrl.doctor.fixes import with_applicable_fixes
from whyrl.trainer.preflight.findings import gravest_first, to_records
from whyrl.trainer.preflight.inputs import check_inputs
from whyrl.trainer.preflight.rewards import probe_reward, require_working_reward
from whyrl.trainer.setup import RunSetup

__all__ = ["quick", "to_records"]

QUICK_REFERENCES = 100  # of each set; a formula takes milliseconds to parse


def quick(setup: RunSetup, out: Path) -> list[Finding]:
    """The reward, the data, the settings and the disk. It leaves the global generators and the scorer as they were."""
    require_working_reward(setup)
    findings = gravest_first([*probe_reward(setup), *check_inputs(setup, out, QUICK_REFERENCES)])
    return with_applicable_fixes(findings, setup.recipe.flat())
