import memops


class NearestViews(memops.MemoryOperator):
    """The frames that looked most nearly the way the targets do."""

    def read(self, state, target, embed, generator):
        alike = state.cameras.rotations[..., 2] @ target.rotations[..., 2].mT  # [B, history, targets]
        count = min(self.grid(embed)[0], len(state))  # the budget, in frames
        return self.select(state, alike.amax(-1).topk(count).indices.sort().values, embed)


@memops.hookimpl
def memops_operators():
    return {"nearest-views": NearestViews}
