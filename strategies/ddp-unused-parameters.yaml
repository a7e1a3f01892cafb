# For models in which some parameters sit out some updates.
name: ddp
find_unused_parameters: true
