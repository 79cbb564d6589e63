"""From a config to a model in which every FFN is treated alike: widths, roles, initialisation and checks."""
