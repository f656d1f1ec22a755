"""Formats values for use in one-line messages."""


def format_bytes(size_bytes: float) -> str:
    """Return `size_bytes` in GB, or in MB if it is below 0.01 GB."""
    if size_bytes >= 1e7:
        return f"{size_bytes / 1e9:,.2f} GB"
    return f"{size_bytes / 1e6:.1f} MB"


def get_first_line(error: BaseException | str) -> str:
    """Return the first line of the message of `error` without a final period, or its type name if it is empty."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def escape_surrogates(text: str) -> str:
    """Return `text` with each lone surrogate replaced by its backslash escape.

    Surrogates come from invalid request fields, and from file names that are not UTF-8.
    """
    return text.encode(errors="backslashreplace").decode()


def format_parameter_count(count: float) -> str:
    """Return `count` as in a model's name, such as 135M or 1.7B."""
    return f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M"
