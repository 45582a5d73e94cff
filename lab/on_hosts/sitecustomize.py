"""Every Python on a test host runs this. It keeps Ray from looking for a route to a public DNS server.

That is how Ray finds its own address, even when it has been given one.
"""

import importlib.machinery
import os
import sys


class TellsRayItsAddress(importlib.machinery.SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name == "ray._common.network_utils":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            spec.loader = cls(name, spec.origin)
            return spec
        return None

    def exec_module(self, module):
        super().exec_module(module)
        assert hasattr(module, "node_ip_address_from_perspective"), "Ray has moved the function that this replaces"
        module.node_ip_address_from_perspective = lambda *where, **how: os.environ["HOST_IP"]


sys.meta_path.insert(0, TellsRayItsAddress)
