"""`to_records` turns one decoded row of any trainer's rollouts into records with the keys of whyrl's own."""

from whyrl.doctor.logs.rollout_records.columns import Record, completion_key, read_columns
from whyrl.doctor.logs.rollout_records.names import step_in_path
from whyrl.doctor.logs.rollout_records.trainers import to_records, trainer_of

__all__ = ["Record", "completion_key", "read_columns", "step_in_path", "to_records", "trainer_of"]
