"""Valid and invalid argument tuples from specs, and the calibration of specs against backends."""
