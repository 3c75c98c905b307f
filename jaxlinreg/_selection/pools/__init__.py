"""Where the candidates are held: on one device, across several, or on disk."""
