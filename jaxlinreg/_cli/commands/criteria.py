"""Map the names that --criterion takes to the library's criteria (acquisition functions)."""

import jaxlinreg as jlr

CRITERIA_BY_NAME = {
    "i-optimal": jlr.criteria.IOptimal,
    "variance": jlr.criteria.Variance,
    "d-optimal": jlr.criteria.DOptimal,
    "a-optimal": jlr.criteria.AOptimal,
    "coverage": jlr.criteria.Coverage,
}
