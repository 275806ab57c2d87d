"""What a call should return: exact or float64 results, and the tolerances around them."""
