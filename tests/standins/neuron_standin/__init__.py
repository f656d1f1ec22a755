"""The code that the stand-ins for AWS's Neuron libraries share: a simulated instance, its runtime, and a torch model.

Put the parent of this directory on PYTHONPATH, and its bin/ on PATH. Where a real library would silently compute a
wrong result, a stand-in either does the same or raises `SilentMisuseError`. These variables configure the stand-ins:

STANDIN_INSTANCE            the instance type, by default inf2.xlarge
STANDIN_LOCKS               a directory shared by the processes that compete for cores, ports and scratch directories
STANDIN_COMPILE_LOG         a file with one line for each compilation
STANDIN_COMPILE_SECONDS     how long a compilation keeps a child process busy
STANDIN_COMPILER_COUNT_LOG  a file with one line for each compilation: how many compilers would run concurrently
STANDIN_CALL_LOG            a file with one line for each graph call: `prefill n`, `decode` or `verify B K`

B is the batch size, K the query length of a verify graph, and V the vocabulary size.
"""


class SilentMisuseError(Exception):
    """The real library would accept this call, and then do something that the caller did not intend."""


def reject_misuse_if(condition, message):
    if condition:
        raise SilentMisuseError(message)
