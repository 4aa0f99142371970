"""A head's logits as it drafts, beside what its arithmetic in plain torch gives."""

from trunkline.speculation.head_drafter import HeadDrafter


def record_logits(monkeypatch, head_class):
    """A list that grows by a row for each token that the head steps from."""
    logits, step = [], head_class.step

    def recording_step(self, *arguments):
        states, found = step(self, *arguments)
        logits.extend(found)
        return states, found

    monkeypatch.setattr(head_class, "step", recording_step)
    return logits


def record_plain_logits(monkeypatch, plain):
    """The same rows, from `plain`."""
    wanted, grow = [], HeadDrafter.grow

    def recording_grow(self, drafts):
        (draft,) = drafts
        for parent in draft.frontier:
            wanted.append(plain.logits(list(draft.span.context), [node.token for node in parent.lineage()]))
        grow(self, drafts)

    monkeypatch.setattr(HeadDrafter, "grow", recording_grow)
    return wanted
