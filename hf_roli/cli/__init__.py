"""The command line: parse, call, print. `__init__.pyi` lists the exports, which are imported on first use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
