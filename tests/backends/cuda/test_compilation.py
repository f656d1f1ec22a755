"""Every kernel compiles for a GPU, which Triton's interpreter does not show."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from specd.backends.cuda import kernels
from tests.standins.compile_target import SHARED_MEMORY_BYTES
from tests.support.families import FULL, LINEAR, QWEN3_5_MOE
from tests.support.models import make_model

# The heads have real sizes, which the shared memory depends on.
MODEL_OPTIONS = QWEN3_5_MOE | {
    "vocab_size": 320,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 15,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}


def test_every_kernel_compiles_within_the_shared_memory_and_without_a_register_race(tmp_path):
    cache_directory = tmp_path / "cache"
    completed = subprocess.run(
        [sys.executable, "-m", "tests.backends.cuda.compile_kernels", make_model(tmp_path, **MODEL_OPTIONS)],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache_directory)},
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stderr

    compiled = json.loads(completed.stdout)
    sources = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    expected_names = set(re.findall(r"def (_\w+_kernel)\(", sources))
    for expected_architecture in (80, 90):
        assert {name for architecture, name, _ in compiled if architecture == expected_architecture} == expected_names
    for architecture, name, shared_bytes in compiled:
        assert shared_bytes <= SHARED_MEMORY_BYTES[architecture], (architecture, name)

    # A wgmma that reads an operand from registers must not be pending when the next iteration writes them.
    listings = [path.read_text() for path in cache_directory.glob("*/*.ptx")]
    listings = [listing for listing in listings if re.search(r"wgmma\.mma_async.*\}, \{", listing)]
    assert set(re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", "".join(listings))) == {"0"}
