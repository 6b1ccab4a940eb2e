from tests.serving.sandbox import sandbox

__all__ = ["sandbox"]
