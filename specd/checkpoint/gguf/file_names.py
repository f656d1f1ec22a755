"""The conventions for the names of GGUF files: shards, and quantization tags such as Q4_K_M. It loads no NumPy."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from specd.errors import ModelError

GGUF_SUFFIX = ".gguf"
SHARD_PATTERN = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)
TAG_PATTERN = re.compile(
    r"(?i)(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?)(?![a-z0-9])"
)


def list_shards(file: str) -> list[str]:
    """Return the names of all shards of the split model that `file` belongs to, or else only `file`."""
    match = SHARD_PATTERN.fullmatch(file)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [file]
    return [f"{match['stem']}-{index + 1:05}-of-{match['count']}.gguf" for index in range(int(match["count"]))]


def get_model_stem(file: str) -> str:
    """Return `file` without its shard number and its suffix."""
    match = SHARD_PATTERN.fullmatch(file)
    return match["stem"] if match else file.removesuffix(GGUF_SUFFIX)


def find_tag(file: str) -> str | None:
    """Return the last quantization tag in the relative path `file`, in upper case."""
    tags = TAG_PATTERN.findall(get_model_stem(file))
    return tags[-1].upper() if tags else None


def matches_tag(file: str, tag: str) -> bool:
    """Return whether `tag` is the quantization tag or the relative path of `file`, in any case."""
    return tag.upper() in (find_tag(file), file.upper())


def list_models(files: Iterable[str]) -> list[str]:
    """Return the only or first file of each GGUF model among `files`.

    Projectors and importance matrices are omitted unless there is nothing else, so that their rejection is reported.
    """
    first_files = sorted({list_shards(file)[0] for file in files if file.endswith(GGUF_SUFFIX)})
    return [file for file in first_files if not _is_auxiliary(file)] or first_files


def has_only_gguf_weights(files: Sequence[str]) -> bool:
    return bool(list_models(files)) and not any(file.endswith(".safetensors") for file in files)


def select_model(repository: str, files: Iterable[str], tag: str | None) -> str:
    """Return the file of the one model that `tag` selects among `files`. Raise ModelError with the choices if none."""
    models = list_models(files)
    if not models:
        raise ModelError(f"{repository} has no GGUF files, so it has no quantization {tag}. Omit the tag.")
    matches = [file for file in models if tag is None or matches_tag(file, tag)]
    if len(matches) == 1:
        return matches[0]
    tag_counts = Counter(map(find_tag, models))
    choices = [
        file_tag if (file_tag := find_tag(file)) and tag_counts[file_tag] == 1 else file for file in matches or models
    ]
    if tag is None:
        cause = "has several quantizations"
    else:
        cause = f"has several {tag} models" if matches else f"has no quantization {tag}"
    example = "Q4_K_M" if "Q4_K_M" in choices else choices[0]
    raise ModelError(f"{repository} {cause}. Choose one, as in {repository}:{example}, of: {', '.join(choices)}.")


def _is_auxiliary(file: str) -> bool:
    name = file.rpartition("/")[2].lower()
    return "mmproj" in name or ("imatrix" in name and not find_tag(name))  # a model's name may mention its imatrix
