"""A script that is written for one device. It runs once, and only its networks' passes are cut over the workers."""
