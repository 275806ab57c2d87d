"""The commands' checks. Each supplies cases to the judge, and little else."""
