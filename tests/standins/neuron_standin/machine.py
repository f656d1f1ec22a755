"""Describes the instance that STANDIN_INSTANCE names. neuron-ls imports this, so it uses only the standard library."""

import os
from collections import namedtuple

Machine = namedtuple("Machine", "chip_type chip_count cores_per_chip gib_per_chip tp_degrees logical_nc_config")

CHIP_COUNTS = {
    "inf2.xlarge": 1,
    "inf2.24xlarge": 6,
    "inf2.48xlarge": 12,
    "trn1.2xlarge": 1,
    "trn1.32xlarge": 16,
    "trn2.48xlarge": 16,
    "trn3.48xlarge": 16,
}
TP_DEGREES = {"inf2": (1, 2, 4, 8, 24), "trn1": (1, 2, 8, 16, 32), "trn2": (1, 2, 4, 8, 16, 32, 64)}
GIB_PER_CHIP = {"inf2": 32, "trn1": 32, "trn2": 96, "trn3": 144}


def get_machine():
    instance = os.environ.get("STANDIN_INSTANCE", "inf2.xlarge")
    chip_type = instance.partition(".")[0]
    if chip_type in ("inf2", "trn1"):
        logical_nc_config = 1
        cores_per_chip = 2
        tp_degrees = TP_DEGREES[chip_type]
    else:
        logical_nc_config = int(os.environ.get("NEURON_LOGICAL_NC_CONFIG", 2))
        cores_per_chip = 8 // logical_nc_config
        tp_degrees = TP_DEGREES["trn2"]
    return Machine(
        chip_type, CHIP_COUNTS[instance], cores_per_chip, GIB_PER_CHIP[chip_type], tp_degrees, logical_nc_config
    )
