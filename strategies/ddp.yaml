# Every worker holds the whole model. The fastest choice when it fits.
name: ddp
