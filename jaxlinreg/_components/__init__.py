"""The code that bases and kernels share: how they declare their parameters, and how their inputs are read."""
