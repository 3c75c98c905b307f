"""Pytrees, errors, input checks, chunks, devices and calls to users' code."""
