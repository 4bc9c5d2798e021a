"""Turns GPU kernels into host code for the simulator."""
