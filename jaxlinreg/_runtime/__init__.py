"""What every compiled program needs: pytrees, errors, statuses, devices and calls to users' functions.

A *program* is a function of ours that `devices.run_program` compiles. A public function checks shapes and types, runs a
program, and reports the `Status` that comes back. Nothing here knows about regression, or imports the rest of the
library.
"""
