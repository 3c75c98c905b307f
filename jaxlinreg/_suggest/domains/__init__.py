"""A domain is what `suggest` picks among: a pool or a Space. Each kind screens its candidates and selects from them."""
