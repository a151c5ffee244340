"""The public transforms. Each records its function once (`linearize`) and sweeps the tape."""
