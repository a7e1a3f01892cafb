"""`itw plan`: estimate a job's memory and traffic under each strategy, before it is queued."""
