"""`detect_anomaly`: the check of each step, and the search for where a NaN began."""
