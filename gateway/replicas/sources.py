"""Where replicas are discovered."""


def source_address(text: str) -> str:
    if not text.startswith(("kubernetes://", "dns://")):
        raise ValueError("start it with kubernetes:// or dns://")
    return text
