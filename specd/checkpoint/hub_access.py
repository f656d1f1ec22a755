"""Controls the terminal output of huggingface_hub, and converts its errors to specd's.

The library's submodules take 0.2 s to import, so they are imported on first use. A local model never needs them.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from huggingface_hub import constants

from specd.errors import HUB_UNREACHABLE, ModelError
from specd.utils.formatting import get_first_line
from specd.utils.system import translate_write_errors

MAX_ETAG_TIMEOUT_SECONDS = 86_400

# httpcore2 2.19 passes this timeout to epoll, which raises OverflowError for one above 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_ETAG_TIMEOUT_SECONDS)


@contextmanager
def access_hub(model_name: str, show_progress_bars: bool = False) -> Iterator[None]:
    """Silence huggingface_hub within the block, and convert the block's errors to a ModelError about `model_name`."""
    with _translate_hub_errors(model_name), _silence_hub(show_progress_bars):
        yield


@contextmanager
def _silence_hub(show_progress_bars: bool) -> Iterator[None]:
    """Suppress the library's warnings. Its settings are restored afterwards, for a program that embeds specd."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    logger = logging.getLogger("huggingface_hub")
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        is_set_by_environment = constants.HF_HUB_DISABLE_PROGRESS_BARS is not None
        if not show_progress_bars and not is_set_by_environment and not are_progress_bars_disabled():
            disable_progress_bars()
            stack.callback(enable_progress_bars)
        yield


@contextmanager
def _translate_hub_errors(model_name: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, HFValidationError, RevisionNotFoundError

    try:
        with translate_write_errors(Path(constants.HF_HUB_CACHE), "HF_HOME"):
            yield
    except ModelError:
        raise
    except HFValidationError as error:
        raise ModelError(f"The model {model_name!r} is neither a directory nor a Hugging Face id.") from error
    except GatedRepoError as error:
        raise ModelError(f"{model_name} is gated. Accept its terms on Hugging Face, and set HF_TOKEN.") from error
    except RevisionNotFoundError as error:
        raise ModelError(f"{model_name} names a revision that the model does not have.") from error
    except Exception as error:  # the hub's HTTP library, and so the type of its errors, differs between versions
        response = error.response if isinstance(error, HfHubHTTPError) else None
        if response is not None and response.status_code in (401, 403, 404):
            raise ModelError(
                f"The model {model_name} is not a local file or directory, and was not found on Hugging Face "
                f"(HTTP {response.status_code}). Check the name; a private model needs HF_TOKEN."
            ) from error
        if constants.HF_HUB_OFFLINE:
            raise ModelError(
                f"Cannot download {model_name}: HF_HUB_OFFLINE is set. Unset it, or name a directory that contains "
                "the model.",
                HUB_UNREACHABLE,
            ) from error
        hint = "Check the network, or name a directory that contains the model."
        raise ModelError(f"Cannot download {model_name}: {get_first_line(error)}. {hint}", HUB_UNREACHABLE) from error
