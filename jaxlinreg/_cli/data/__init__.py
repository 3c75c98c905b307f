"""Decide what the columns of the command's tables mean, and turn them into the library's arguments.

An *input* is a column that the model reads. A *response* is a measured column that it predicts, and a *result* is one
run's value there. A column is known by its *key*, which is its name, tidied and without letter case.

The flag --target, some messages and the model file call a response a "target". The library's targets are unrelated:
they are the inputs whose variance `IOptimal` lowers.
"""
