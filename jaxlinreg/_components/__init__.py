"""What bases and kernels share: their parameters, and how the inputs that they take are read."""
