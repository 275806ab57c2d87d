"""One module per framework: arrays in, values and derivatives out. No mathematics."""
