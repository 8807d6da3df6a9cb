"""Whether to believe an LLM judge, and whether a pattern earned its calls."""

from functools import cache

__version__ = "0.2.0"


# The public names are listed in __init__.pyi. It is parsed, and each name is imported, on first
# use, since the command line needs neither.
@cache
def _load_stub() -> tuple:
    import lazy_loader

    return lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    get_attribute, _, names = _load_stub()
    return names if name == "__all__" else get_attribute(name)


def __dir__() -> list[str]:
    return _load_stub()[1]()
