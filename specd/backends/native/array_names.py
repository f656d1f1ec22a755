"""The names of a model's arrays. The cpu backend stores them in compiled directories, so they must not change."""

# The arrays of a layer are named `{layer_index}.{name}`.
QKV = "qkv"  # also a delta net's input projection
MIXER_OUTPUT = "output"
QUERY_NORM = "query.gain"
KEY_NORM = "key.gain"
VALUE_NORM = "value.gain"
SINKS = "sinks"
DELTA_GATES = "delta_gates"
CONVOLUTION = "convolution"
DECAY_RATES = "decay_rates"
DECAY_BIASES = "decay_biases"
HEAD_NORM = "head.gain"
GATE_UP = "gate_up"
DOWN = "down"
ROUTER = "router"
EXPERTS_PREFIX = "experts."  # of GATE_UP and DOWN; such a matrix has the columns of each expert in turn
EXPERT_SCALES = "expert_scales"
FEED_FORWARD_NORM = "feed_forward.output_gain"
LAYER_INPUT_GATE = "layer_input.gate"
LAYER_INPUT_OUTPUT = "layer_input.output"
OUTPUT_SCALE = "output_scale"

LAYER_PROJECTION = "layer_projection"
LM_HEAD = "head"
# The tables are the last arrays, in this order.
EMBEDDINGS = "embeddings"
LAYER_EMBEDDINGS = "layer_embeddings"
MARKOV_EMBEDDINGS = "markov_embeddings"

# Only a draft head has these.
KV = "kv"  # of a layer, whose QKV then has only the queries and any gates
STATE_PROJECTION = "state_projection"
PROJECTED_STATE_NORM = "state_projection.output_gain"
EMBEDDING_NORM = "embedding.gain"
STATE_NORM = "state.gain"
FUSION = "fusion"
TOKEN_OFFSETS = "token_offsets"  # float32 is exact for any vocabulary
MARKOV_PROJECTION = "markov_projection"

# Appended to a matrix's name, for its optional float32 vectors.
INPUT_NORM_SUFFIX = ".gain"
OUTPUT_NORM_SUFFIX = ".output_gain"
BIAS_SUFFIX = ".bias"
SMOOTHING_SUFFIX = ".smoothing"
INPUT_ORDER_SUFFIX = ".input_order"  # int32 [expert, depth]


def get_part_name(name: str, first_module_index: int) -> str:
    """Return the name of a part of the fused matrix `name`. A new part starts wherever the stored format changes."""
    return f"{name}.from_{first_module_index}" if first_module_index else name


def get_tap_norm_name(index: int) -> str:
    """Return the name of a draft head's norm on one part of the target's hidden states."""
    return f"taps.{index}.gain"
