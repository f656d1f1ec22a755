"""The calibration of acceptance probabilities."""

import random

import pytest

from specd.draft_proc.calibration import Prior
from specd.draft_proc.proposers.base import NodeProposer
from tests.draft_proc.helpers import ScriptedSequence, create_worker

pytestmark = pytest.mark.usefixtures("only_draft_model")


class ConstantProposer(NodeProposer):
    prior = Prior(("updated",), 1.0)

    def propose_tokens(self, tree, node):
        return [1]

    def compute_prior(self, tree, node, token_id, rank):
        return self.prior


@pytest.mark.parametrize("acceptance_rate", [0.05, 0.5, 0.97])
def test_calibrator_learns_acceptance_rate_of_only_the_updated_bucket(register_proposer, acceptance_rate):
    proposer = ConstantProposer()
    register_proposer(proposer)
    sequence = ScriptedSequence(create_worker(ngram_min_match=10_000), [0])
    generator = random.Random(0)
    proposal = sequence.commit_and_propose([int(generator.random() < acceptance_rate) for _ in range(1000)])
    assert proposal.acceptance_probs[0] == pytest.approx(acceptance_rate, abs=0.07)

    proposer.prior = Prior(("other",), 0.0)
    assert sequence.commit_and_propose([0]).acceptance_probs[0] == 0.5
