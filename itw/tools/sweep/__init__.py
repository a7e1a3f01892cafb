"""`itw sweep`: search hyperparameters, and cross-validate."""
