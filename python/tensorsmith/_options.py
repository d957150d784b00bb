from typing import Any


def refuse_options(owner: str, given: dict[str, Any], **defaults: Any) -> None:
    """Accepts PyTorch's other options only at the values at which they do nothing."""
    for name, value in given.items():
        if name not in defaults:
            raise TypeError(f"{owner} has no option {name!r}")
        if value is not None and (hasattr(value, "ndim") or value != defaults[name]):
            raise NotImplementedError(
                f"{owner}: {name}={value!r} is not supported; leave it at {defaults[name]!r}"
            )
