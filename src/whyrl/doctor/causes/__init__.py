"""The likely causes of a finding are ranked here, by rules over the evidence in a run's log and settings."""
