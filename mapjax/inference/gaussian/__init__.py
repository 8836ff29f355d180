"""Evidence and uncertainty under Gaussian priors."""
