"""Wiring: the stages of a run, in one process or on Ray."""
