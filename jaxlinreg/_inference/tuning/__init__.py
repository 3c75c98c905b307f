"""`tune`, which maximises the marginal likelihood over the hyperparameters (Rasmussen and Williams, 2006, ch. 5).

It has two stages. A search finds a starting point (`starting.py`), and a descent by gradient (`descent.py`) then
minimises the negative log marginal likelihood (`objective.py`) from there.
"""
