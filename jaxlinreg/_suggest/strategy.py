"""A `Strategy` names what `suggest` has decided. `decisions.py` chooses the names, and the later steps act on them."""

import dataclasses

from .._fit.constants import SHORTLIST_ROWS

#: These are the criteria that a caller may name in `suggest(learn_by=)`. Each can be a Strategy's `criterion`.
LEARNING_CRITERIA = ("i-optimal", "variance", "d-optimal", "a-optimal", "coverage")

# For four fields of a Strategy, these are the values that `suggest` may choose, and the words that they print as. Any
# other value was asked for by the caller.
_DESCRIPTIONS = {
    "scale": {
        "as given": "the labels as they are",
        "indicators": "a column of 0 and 1 for each class",
        "by evidence": "the labels, bent along a logarithm as far as the evidence asks",
        "sharpened": "the logarithm of each label's shortfall from the best",
    },
    "model": {
        "smooth": "a Gaussian process with a line and a Matérn kernel",
        "your own": "your own, tuned by the evidence",
        "local": "a Gaussian process with short widths and no line, which keeps a search out of the corners",
    },
    "criterion": {
        "spread": "spread the picks evenly, since the labels say nothing yet",
        "learning": "lower the variance over the candidates the most (I-optimal), above all where the model errs",
        "margin": "lower the variance the most (I-optimal) among the rows whose class is least sure",
        "improvement": "the greatest expected improvement on the best value that is still within reach",
        "hypervolume": "the greatest expected gain beyond the Pareto front",
        "guided": "the rows that the earlier tasks expect most of, apart from each other, until there are more labels",
        "hunt": "the rows that are likeliest to be of that class, apart from each other",
        "targets": "lower the variance at the targets the most (I-optimal)",
        "feasibility": "the best chance of keeping the limits, since no run has kept them yet",
    },
    "shortlist": {
        "all": "none, so every eligible row is a candidate for every pick",
        "random": f"{SHORTLIST_ROWS:,} eligible rows at random, since more would only add extreme ones",
        "promising": f"the {SHORTLIST_ROWS:,} most promising eligible rows, with a few at random",
        "unsure": "the rows whose two likeliest classes are closest",
        "near": "the eligible rows that are nearest to the targets, and as many at random",
        "even": "runs that fill the space evenly",
        "evolved": "runs all over the space and near the best so far, refined by an evolution strategy",
    },
}


@dataclasses.dataclass(frozen=True)
class Strategy:
    """What `suggest` chose, each as a short name. It prints in plain words.

    Attributes:
        scale: how the labels are modelled, which may be through a warp (a monotone map).
        model: the kind of model.
        criterion: what the picks are made by (the acquisition function).
        shortlist: which candidates the picks are made among.
        remarks: what else is worth knowing about these data and picks.
        trust: for each task in `earlier=`, how closely the model follows it: 1 wholly, 0 not at all, and −1 in reverse.
    """

    scale: str
    model: str
    criterion: str
    shortlist: str
    remarks: tuple[str, ...] = ()
    trust: tuple[float, ...] = ()

    def __str__(self) -> str:
        lines = []
        for topic, descriptions in _DESCRIPTIONS.items():
            name = getattr(self, topic)
            description = descriptions.get(name, f"{name}, as asked")
            lines.append(f"{topic.title()}: {description}.")
        if self.trust:
            trusts = ", ".join(f"{trust:z.2f}" for trust in self.trust)
            lines.append(f"Trust in each earlier task, from −1 to 1: {trusts}.")
        return "\n".join([*lines, *self.remarks])
