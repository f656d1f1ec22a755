import functools
import gc
import importlib
import os
import shutil
import subprocess
import tempfile

import huggingface_hub.constants
import hypothesis
import pytest

# The tests share the user's downloads, but have their own specd cache and socket directory.
# These variables must be set before specd is imported.
RUNTIME_DIRECTORY = tempfile.mkdtemp(prefix="specd-tests-")
os.environ["HF_HOME"] = huggingface_hub.constants.HF_HOME
os.environ["XDG_RUNTIME_DIR"] = RUNTIME_DIRECTORY
# xdist workers inherit TESTS_CACHE from the controller, so the kernels are compiled once.
os.environ["XDG_CACHE_HOME"] = os.environ.setdefault("TESTS_CACHE", RUNTIME_DIRECTORY)
for name in [name for name in os.environ if name.startswith("SPECD_")]:
    del os.environ[name]
if shutil.which("nvidia-smi") or shutil.which("neuron-ls"):  # most tests are for the cpu backend
    os.environ["SPECD_BACKEND"] = "cpu"
# Triton reads this when it is first imported, which transformers may do before any test of the cuda backend.
if not (shutil.which("nvidia-smi") and importlib.import_module("torch").cuda.is_available()):
    os.environ["TRITON_INTERPRET"] = "1"
# Tests also download through transformers. httpcore2 2.19 raises OverflowError for a timeout above 24 days.
huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, 86_400)
# Test processes share the cores, so torch's idle OpenMP threads must not spin.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
gc.set_threshold(50_000)  # with torch and transformers imported, a full collection is slow

DIRECTORY_RANKS = {"scripts": -1, "systemd": 1, "api": 2, "batch": 2, "ipc": 2, "models": 2}  # all others have 0

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start with the longest files and end with the shortest, so that all test processes finish together."""
    items.sort(key=lambda item: DIRECTORY_RANKS.get(item.path.parent.name, 0))
    if shutil.which("neuron-ls"):  # this process holds its NeuronCores until it exits
        items.sort(key=lambda item: "loaded_backend" in item.fixturenames)
    gc.freeze()  # no later collection traverses the imported modules


def pytest_unconfigure():
    shutil.rmtree(RUNTIME_DIRECTORY)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a random Llama that has no EOS token."""
    from tests.support.models import make_model

    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def unrelated_model(tmp_path_factory):
    """A model with the tokenizer of `tiny_model`, which rejects nearly all of its draft tokens."""
    from tests.support.models import make_model

    return make_model(tmp_path_factory.mktemp("unrelated"), seed=1, num_hidden_layers=1)


@pytest.fixture(scope="session")
def float32_model(tmp_path_factory):
    """A float32 model, so that rounding hides no fault. Its heads allow a tensor-parallel size of 2."""
    import torch

    from tests.support.models import make_model

    config = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "rope_theta": 500.0}
    return make_model(tmp_path_factory.mktemp("float32"), dtype=torch.float32, **config)


@pytest.fixture(scope="session")
def get_family_model(tmp_path_factory):
    """A function that returns the directory of a random checkpoint for a key of FAMILY_OPTIONS."""
    from tests.support.families import FAMILY_OPTIONS
    from tests.support.models import make_model

    return functools.cache(lambda name: make_model(tmp_path_factory.mktemp("family"), **FAMILY_OPTIONS[name]))


@pytest.fixture(scope="session")
def get_trained_head(tmp_path_factory):
    """A function that returns the TrainedHead for a key of HEAD_CLASSES."""
    from tests.support.trained_heads import train_head

    return functools.cache(lambda kind: train_head(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def block_model(tmp_path_factory):
    """A random Llama whose matrices have whole blocks of 32 inputs. Its GGUF file has a tensor of RoPE factors."""
    from tests.support.families import make_rope_parameters
    from tests.support.models import make_model

    rope_parameters = make_rope_parameters(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "num_key_value_heads": 2}
    return make_model(tmp_path_factory.mktemp("blocks"), rope_parameters=rope_parameters, **sizes)


@pytest.fixture(scope="session")
def write_tiny_gguf(block_model):
    """A function that writes `block_model` in GGUF format, and returns the path of its only or first file."""
    from tests.support.gguf_files import convert_checkpoint, write_gguf_content

    metadata, tensors = convert_checkpoint(block_model)

    def write_file(path, dtype="Q8_0", changes=None, **writer_options):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_gguf_content(path, metadata | (changes or {}), tensors, dtype, **writer_options)
        return next(path.parent.glob(f"{path.stem}-00001-of-*.gguf")) if writer_options else path

    return write_file


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    """A copy of `tiny_model` that a test may modify."""
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def backend_factory():
    """A function like `load_backend`, whose backends are closed after the test."""
    from tests.support.models import load_backend

    backends = []

    def create_backend(directory, **fields):
        backend = load_backend(directory, **fields)
        backends.append(backend)
        return backend

    yield create_backend
    for backend in backends:
        backend.close()


@pytest.fixture(scope="session")
def daemon(tiny_model):
    """A shared daemon that drafts in every step. A test must leave it running and idle."""
    from tests.support.forced_drafting import FORCED_DRAFTING_ENV
    from tests.support.serving import ANY_PORT, start_daemon

    arguments = ["--target", tiny_model, "--draft", tiny_model, "--http", ANY_PORT]
    with start_daemon(*arguments, stdin=subprocess.PIPE, env=FORCED_DRAFTING_ENV) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def slow_daemon():
    """A shared daemon whose requests run long enough to be interrupted."""
    from tests.support.models import SMOLLM_135M
    from tests.support.serving import ANY_PORT, start_daemon

    with start_daemon("--target", SMOLLM_135M, "--max-sequences", 2, "--max-queue", 2, "--http", ANY_PORT) as daemon:
        yield daemon
