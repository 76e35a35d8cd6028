from tests.support.release import release

__all__ = ["release"]
