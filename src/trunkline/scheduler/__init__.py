"""Admission, step planning and preemption."""
