"""This package holds confidence intervals, paired comparisons, and the analysis of training curves."""
