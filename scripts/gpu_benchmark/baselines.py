"""Measures what specd is compared with: the memory bandwidth, cuBLAS and transformers."""

from collections.abc import Iterator
from functools import partial

import torch

from scripts.gpu_benchmark.model_pair import create_config
from scripts.gpu_benchmark.timing import DEVICE, measure_seconds
from scripts.gpu_benchmark.workload import Benchmark, Measurement, Workload

BANDWIDTH_TENSOR_BYTES = {"cuda": 1 << 31, "cpu": 1 << 20}
LAUNCH_COUNT = 8  # for each synchronization
NUM_TRANSFORMERS_TOKENS = 48


def measure_device(benchmark: Benchmark) -> Iterator[Measurement]:
    yield _measure_bandwidth(benchmark.workload)
    yield _measure_cublas(benchmark.workload)


def _measure_bandwidth(workload: Workload) -> Measurement:
    """Return the bytes per second that an elementwise kernel reads and writes."""
    source = torch.ones(BANDWIDTH_TENSOR_BYTES[DEVICE] // 4, device=DEVICE)
    destination = torch.ones_like(source)
    seconds = measure_seconds(
        lambda: [torch.add(source, 1, out=destination) for _ in range(LAUNCH_COUNT)], workload.repeat_count
    )
    bandwidth = 2 * LAUNCH_COUNT * source.nbytes / seconds
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    return Measurement("bandwidth", bandwidth, f"{bandwidth / 1e9:,.0f} GB/s on the {name}")


def _measure_cublas(workload: Workload) -> Measurement:
    """Return the seconds of the matrix products in the layers of the target's prefill, fused as specd fuses them."""
    shape = workload.target
    sizes = [
        (shape.hidden_size, shape.hidden_size + 2 * shape.kv_size),
        (shape.hidden_size, shape.hidden_size),
        (shape.hidden_size, 2 * shape.intermediate_size),
        (shape.intermediate_size, shape.hidden_size),
    ]
    create_tensor = partial(torch.randn, dtype=torch.bfloat16, device=DEVICE)
    operands = [
        (create_tensor(workload.num_prefill_tokens, input_size), create_tensor(output_size, input_size))
        for input_size, output_size in sizes
    ]

    def run_products() -> None:
        for inputs, weights in operands * shape.num_hidden_layers:
            torch.nn.functional.linear(inputs, weights)

    seconds = measure_seconds(run_products, workload.repeat_count)
    return Measurement("cublas", seconds, f"{1000 * seconds:.1f} ms")


def measure_transformers(benchmark: Benchmark) -> Iterator[Measurement]:
    """Yield the decode tokens per second of `generate`, on random weights of the target's shape."""
    import transformers  # slow to import

    workload = benchmark.workload
    with torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(**create_config(workload.target))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    input_ids = torch.tensor(workload.create_prompts(1, workload.num_prompt_tokens), device=DEVICE)
    generate = partial(
        model.generate, input_ids, attention_mask=torch.ones_like(input_ids), do_sample=False, pad_token_id=0
    )
    total_seconds = measure_seconds(partial(generate, max_new_tokens=NUM_TRANSFORMERS_TOKENS), 3)
    prefill_seconds = measure_seconds(partial(generate, max_new_tokens=1), 3)
    speed = (NUM_TRANSFORMERS_TOKENS - 1) / (total_seconds - prefill_seconds)
    yield Measurement("transformers", speed, f"{speed:.1f} tokens/s with version {transformers.__version__}")
