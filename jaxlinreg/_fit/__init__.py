"""`fit`: the default Gaussian process, from raw tables to a calibrated belief. It runs on the host."""
