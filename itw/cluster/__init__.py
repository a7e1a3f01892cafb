"""Where the workers are: launchers, devices, signals and liveness."""
