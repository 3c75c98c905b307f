"""Choose which handwritten digits to label, beside random picks. It needs the `sklearn` extra, which has the data.

The images are UCI's Optical Recognition of Handwritten Digits (Alpaydin and Kaynak, 1998).
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import jaxlinreg as jlr

FIRST = 30
BATCH = 30
ROUNDS = 3
images, digits = load_digits(return_X_y=True)
order = np.random.default_rng(0).permutation(len(images))
test = order[:600]
pool = order[600:]
x = images[pool]
y = digits[pool]

labelled = np.arange(len(pool)) < FIRST
for _ in range(ROUNDS):
    new = jlr.suggest(x[labelled], y[labelled], x, BATCH, aim="classify", mask=~labelled)
    labelled[new.indices] = True
print(new.strategy)

print(f"\nAccuracy on {len(test)} other images, after {labelled.sum()} labels:")
for name, rows in (("picked", labelled), ("random", np.arange(labelled.sum()))):
    found = jlr.classify(jlr.fit(x[rows], y[rows], pool=x, classes=True), images[test])
    other = LogisticRegression(max_iter=1000).fit(x[rows], y[rows]).score(images[test], digits[test])
    print(f"{name}: {np.mean(found.label == digits[test]):.1%} by classify, {other:.1%} by a logistic regression")
