"""Submitted runs. They belong to the cluster: a registry on its head keeps their records, and restarts their drivers.

The command's `client` calls the `registry`, where each run has a `supervision`. That starts a `host` actor, whose child
is the driver. The driver's own side is `raymx.runtime.submitted` and `raymx.runtime.stages`.
"""
