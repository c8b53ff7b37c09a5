"""Optical flow, and its fusion with appearance."""
