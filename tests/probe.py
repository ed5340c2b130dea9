"""A plugin whose memory calls a test back, from inside each training step and each rollout."""

import memops

in_training, in_rollouts = [], []


class Probe(memops.MemoryOperator):
    def read(self, state, target, embed, generator):
        for call in in_training if self.training else in_rollouts:
            call()
        return self.select(state, [-1], embed)


@memops.hookimpl
def memops_operators():
    return {"probe": Probe}
