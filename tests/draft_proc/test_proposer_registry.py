"""A new proposer needs only an entry in the registry."""

import pytest

from specd.draft_proc.calibration import Prior
from specd.draft_proc.proposers.base import BatchedProposer, NodeProposer
from tests.draft_proc.helpers import ScriptedSequence, create_worker, propose_chain
from tests.support.draft_link import SLOW_TARGET_BUDGET, connect_draft_client, make_draft_handler
from tests.support.scheduling import PROMPT_TOKEN_IDS, SAMPLING_PARAMS, get_token_ids, make_request, run_requests

pytestmark = pytest.mark.usefixtures("only_draft_model")


class ScriptedProposer(NodeProposer):
    """Proposes `token_ids[position]` at each position of the sequence, and records the committed tokens."""

    def __init__(self, token_ids, logit):
        self.committed_token_ids = []
        self._token_ids = token_ids
        self._logit = logit

    def propose_tokens(self, tree, node):
        return self._token_ids[node.sequence_length : node.sequence_length + 1]

    def compute_prior(self, tree, node, token_id, rank):
        return Prior(("scripted", self._logit), self._logit)

    def commit_token(self, tree, node, token_id):
        self.committed_token_ids.append(token_id)


class IncrementProposer(BatchedProposer):
    """Gives one node the next higher token id as its child in each step."""

    def open_sequence(self, tree, message):
        self._tree = tree

    def try_step(self, request, min_path_prob, deadline):
        max_depth = request.verify_results[0].max_draft_tokens - 1
        for node in self._tree.iterate_best_first(request.supports_trees, max_depth, min_path_prob):
            if not node.is_expanded:
                self._tree.expand_node(node, self, {node.token_id + 1: Prior(("increment",), 2.0)})
                return True
        return False


def test_registered_node_proposer_drafts_for_target(tiny_model, backend_factory, register_proposer):
    target = backend_factory(tiny_model)
    request = make_request(SAMPLING_PARAMS[1], max_tokens=46)
    expected_token_ids = get_token_ids(*run_requests(target, request))
    proposer = ScriptedProposer([*PROMPT_TOKEN_IDS, *expected_token_ids], logit=5.0)
    register_proposer(proposer)

    with connect_draft_client(make_draft_handler(None), SLOW_TARGET_BUDGET, supports_trees=False) as propose:
        (outputs,) = run_requests(target, request, propose=propose)

    assert get_token_ids(outputs) == expected_token_ids
    assert [output.num_accepted_tokens for output in outputs] == [0, 8, 8, 8, 8, 8]
    assert proposer.committed_token_ids == get_token_ids(outputs[:-1])  # no request follows the last step


def test_new_root_is_not_covered_by_its_removed_children(register_proposer):
    proposer = ScriptedProposer([7, 8, 9, 10], logit=5.0)
    trees = []
    proposer.open_sequence = lambda tree, message: trees.append(tree)
    register_proposer(proposer)
    sequence = ScriptedSequence(create_worker(), [7])
    assert sequence.commit_and_propose([8]).draft_token_ids == (9, 10)

    proposer.propose_tokens = lambda tree, node: ()
    assert sequence.commit_and_propose([9]).draft_token_ids == ()
    assert trees[0].root.covered_prob == 0


def test_registered_batched_proposer_steps_until_it_declines(register_proposer):
    register_proposer(IncrementProposer())
    assert propose_chain([7], [20], max_draft_tokens=3).draft_token_ids == (21, 22, 23)


@pytest.mark.parametrize("logits", [(0.0, -1.0), (-1.0, 0.0), (*[-1.0] * 9, 0.0)])
def test_token_of_several_proposers_gets_higher_estimate(register_proposer, logits):
    for logit in logits:
        register_proposer(ScriptedProposer([7, 8], logit))
    proposal = propose_chain([7], [], max_draft_tokens=3)
    assert (proposal.draft_token_ids, proposal.acceptance_probs) == ((8,), (0.5,))


def test_rejections_lower_estimates_of_registered_proposer(register_proposer):
    register_proposer(ScriptedProposer([999] * 20, logit=0.0))
    proposal = propose_chain([0], range(1, 10), max_draft_tokens=1)
    assert proposal.draft_token_ids == (999,)
    assert proposal.acceptance_probs[0] < 0.25
