"""What every compiled program needs: pytrees, errors, statuses, devices and calls to users' code."""
