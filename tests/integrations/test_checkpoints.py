import shutil

from whyrl.doctor.diagnosis import Diagnosis, Finding
from whyrl.integrations.checkpoints import TrainerCheckpoints


def diagnosis(verdict, severity, onset):
    findings = [Finding("reward-collapse", severity, onset, "")]
    return Diagnosis("run", "trl", verdict, "rollback", onset - 1, "", [], {}, findings, [])


def save(folder, *steps):
    for step in steps:
        (folder / f"checkpoint-{step}").mkdir()
        (folder / f"checkpoint-{step}/weights").write_text(str(step))


def test_the_checkpoint_before_a_warning_is_kept_until_a_later_one_proves_good(tmp_path):
    save(tmp_path, 10, 20, 30)
    checkpoints = TrainerCheckpoints.resumed(tmp_path, 30)
    checkpoints.keep(checkpoints.last_good(diagnosis("at-risk", "warning", 20)))
    shutil.rmtree(tmp_path / "checkpoint-10")
    assert (checkpoints.path(10) / "weights").read_text() == "10"
    checkpoints.keep(checkpoints.last_good(diagnosis("broken", "critical", 25)))
    assert [path.name for path in tmp_path.glob("_*")] == ["_last_good_step-20"]


def test_a_checkpoint_of_an_earlier_run_is_never_called_good(tmp_path):
    save(tmp_path, 10)
    assert TrainerCheckpoints.resumed(tmp_path, 0).last_good(diagnosis("broken", "critical", 25)) is None
