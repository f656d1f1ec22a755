"""MXFP4, in which 32 weights have 4-bit float codes and a power of two as their scale, and gpt-oss's layout of it."""

from specd.checkpoint.encoding import MXFP4_ENCODING, IntegerWeights
from specd.checkpoint.quantized.module import StoredModule
from specd.checkpoint.quantized.unpacking import EXPONENT_DTYPES, decode_exponents, read_rows, unpack_codes
from specd.checkpoint.safetensors_file import SafetensorsTensor
from specd.checkpoint.tensors import Indices, MappedTensor, StoredMatrix

GROUP_SIZE = MXFP4_ENCODING.scales[0].group_size
BLOCKS_SUFFIX = "_blocks"


class Mxfp4Matrix(StoredMatrix):
    dtype = "MXFP4"
    encoding = MXFP4_ENCODING

    def __init__(self, codes: SafetensorsTensor, exponents: SafetensorsTensor, shape: tuple[int, int]) -> None:
        self.shape = shape
        self._codes = codes
        self._exponents = exponents

    def read_blocks(self, rows: Indices) -> IntegerWeights:
        codes = unpack_codes(read_rows(self._codes, rows, self.shape[1] // 2), 4)
        return IntegerWeights(codes, [decode_exponents(read_rows(self._exponents, rows)) / 2])  # the levels are doubled


def map_weights(module: StoredModule) -> list[MappedTensor]:
    """Return gpt-oss's stacked experts. They are stored as [expert, output, group, byte], but used transposed."""
    weights = []
    for name in [name.removesuffix(BLOCKS_SUFFIX) for name in module.parameters if name.endswith(BLOCKS_SUFFIX)]:
        codes = module.take_weights(name + BLOCKS_SUFFIX, ("U8",), 4)
        expert_count, output_count, group_count, byte_count = codes.shape
        if 2 * byte_count != GROUP_SIZE:
            raise module.make_error(f"has {name}{BLOCKS_SUFFIX} of {byte_count} bytes each, not {GROUP_SIZE // 2}")
        exponents = module.take_parameter(f"{name}_scales", EXPONENT_DTYPES, codes.shape[:-1])
        input_count = group_count * GROUP_SIZE
        matrix = Mxfp4Matrix(codes, exponents, (expert_count * output_count, input_count))
        shape = (expert_count, input_count, output_count)
        weights.append(MappedTensor(f"{module.name}.{name}", shape, [matrix], is_transposed=True))
    return weights
