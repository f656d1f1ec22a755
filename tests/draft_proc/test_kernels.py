"""The native code of the draft process: its memory safety, its agreement with Python's visits, and its cache."""

import ast
import errno
import random
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from specd.backends.jit import kernel_cache
from specd.backends.jit.object_code import read_object_code
from specd.draft_proc import lookup
from specd.draft_proc.kernels import loader
from specd.draft_proc.proposers.base import NodeProposer
from specd.ipc.messages import ACCEPTED, NOT_VERIFIED, REJECTED
from tests.draft_proc.helpers import ScriptedSequence, create_worker

pytestmark = pytest.mark.usefixtures("only_draft_model")

EXTREME_TOKEN_IDS = [0, 1, -1, 2**31, 2**32, 2**63 - 1, -(2**63)]


class EmptyProposer(NodeProposer):
    def propose_tokens(self, tree, node):
        return ()

    def compute_prior(self, tree, node, token_id, rank):
        raise AssertionError("it proposes no token")


def run_random_steps(token_ids, step_count):
    """Return the proposals for random texts, whose masks and top tokens have any length."""
    generator = random.Random(0)

    def choose_tokens(*counts):
        return generator.choices(token_ids, k=generator.choice(counts))

    sequence = ScriptedSequence(create_worker(), choose_tokens(1), references=((), choose_tokens(300)))
    proposals = []
    for _ in range(step_count):
        text = choose_tokens(0, 1, 1, 1, 2, 5, 200)
        mask = [ACCEPTED] * (len(text) - 1) + generator.choices([REJECTED, NOT_VERIFIED], k=generator.randrange(40))
        top_texts = [choose_tokens(0, 4, 9) for _ in range(generator.randrange(40))]
        max_count = generator.choice([0, 1, 31, 10**9])
        proposals.append(sequence.commit_and_propose(text, tuple(mask), top_texts, max_count=max_count))
    return proposals


@pytest.mark.parametrize("token_ids", [[7], EXTREME_TOKEN_IDS, range(1000)])
def test_any_tokens_give_valid_proposals(token_ids):
    proposals = run_random_steps(token_ids, 300)
    assert any(proposal.draft_token_ids for proposal in proposals)
    for proposal in proposals:
        assert all(-1 <= parent_index < index for index, parent_index in enumerate(proposal.parent_indices))
        assert all(0 < prob <= 1 for prob in proposal.acceptance_probs)


def test_visits_in_python_give_the_same_proposals(register_proposer, monkeypatch):
    monkeypatch.setattr(lookup, "RECYCLING_BYTES", 64)  # since the collisions would differ by sequence id
    expected_proposals = run_random_steps(range(5), 100)
    register_proposer(EmptyProposer())
    for proposal, expected in zip(run_random_steps(range(5), 100), expected_proposals, strict=True):
        assert proposal.draft_token_ids == expected.draft_token_ids
        assert proposal.acceptance_probs == expected.acceptance_probs


@pytest.mark.parametrize("line_number", [0, 1, 137, 900])
def test_copy_resumes_at_the_next_of_many_occurrences(line_number):
    """The index grows during the copy. The output then inserts tokens before one of 1,000 lines with equal starts."""
    lines = [[1, 2, 3, *range(10 * number + 10, 10 * number + 17)] for number in range(1000)]
    reference = [token_id for line in lines for token_id in line]
    sequence = ScriptedSequence(create_worker(), [0], references=(reference,))
    sequence.commit_and_propose(reference[: 10 * line_number + 10])
    proposal = sequence.commit_and_propose([4, 5, 6, 7, 1, 2, 3], seconds_per_token=1e-9, max_count=100)
    assert lines[line_number + 1][3] in proposal.draft_token_ids


def test_cached_kernels_load_without_numba_and_abort_on_an_index_out_of_range():
    loader.load_kernels()
    program = """
import resource, sys
from specd.draft_proc.kernels import loader, nodes
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
kernels = loader.load_kernels()
print("numba" in sys.modules, flush=True)
tree = nodes.TreeData()
tree.nodes.reset(1)
kernels.add_candidates(tree, 1, 0, False)
"""
    completed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert completed.stdout == "False\n"
    assert -completed.returncode in (signal.SIGILL, signal.SIGTRAP)


def test_kernels_compile_once_and_load_with_a_warning_if_the_disk_is_full(monkeypatch, tmp_path, caplog):
    loader.load_kernels()
    compiler = Mock()
    compiler.compile_functions.return_value = read_object_code(loader.get_library_path())
    monkeypatch.setattr(loader, "import_compiler", lambda module_name: compiler)
    monkeypatch.setattr(kernel_cache, "write_object_code", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert loader.load_kernels.__wrapped__().select_nodes
    assert "No space left" in caplog.text
    compiler.compile_functions.assert_called_once()


def test_cache_key_has_every_name_that_kernels_import_from_other_packages():
    imports = [
        node
        for path in Path(loader.__file__).parent.glob("*.py")
        if path.name != "loader.py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("specd")
    ]
    hashed_packages = ("specd.backends.jit", "specd.draft_proc.kernels")
    names = {alias.name for node in imports if not node.module.startswith(hashed_packages) for alias in node.names}
    assert names == loader.EXTERNAL_CONSTANTS.keys()
