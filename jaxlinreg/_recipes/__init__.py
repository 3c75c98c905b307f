"""`fit`: the recommended model, from raw inputs. It tunes on the host in float64, so no optimizer is compiled."""
