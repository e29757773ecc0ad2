"""Hard requests, served by `forget` with its default settings and compared with a refit."""
