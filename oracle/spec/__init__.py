"""What an op, a call and an implementation are: data and interfaces, with no mathematics."""
