"""Where members run: on Ray, or in this process."""
