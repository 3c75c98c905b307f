"""The settings of `fit` and `suggest`. docs/methods.md says how they are used.

A *run* is an evaluated input, and a *pick* is a candidate that `suggest` chooses. A *search* optimises the labels, as
opposed to learning the function. A *width* is a length scale, a *deviation* is a standard deviation, and the *evidence*
is the marginal likelihood. The priors on the default model's hyperparameters are the defaults of `Hyperprior`.
A number that is given with no reason is empirical.

*Earlier tasks* are related data sets, from `suggest(earlier=...)`. The *factored* rows are the labelled rows in a
Gaussian process's Cholesky factor.
"""

import math
from typing import NamedTuple

# Limits on size

#: The most labelled rows in the Cholesky factor of `fit`. This many take a few seconds, and the time is cubic.
FIT_FACTORED_ROWS = 6144
#: The most labels that a Gaussian process is conditioned on. Beyond the factored rows, conjugate gradients find the
#: mean, in quadratic time. Half this many labels already take minutes.
MAX_LABELS = 200_000
#: The most labelled rows in the Cholesky factor of `suggest`. It is lower than for `fit`, since `suggest` is called in
#: every round, and it still holds five batches of 1,000.
SUGGEST_FACTORED_ROWS = 5120
#: The most earlier tasks. Each adds a feature whose weight must be learnt from the new labels.
MAX_TASKS = 32
#: The most picks from a Space in one call. Its evolution strategy costs far more for each pick than a pool does.
MAX_RUNS = 4096

# Tuning


class Hyperprior(NamedTuple):
    """Log-normal priors on the default model's hyperparameters. Each pair is the logarithm's (mean, deviation).

    Variances are multiples of the labels' variance. Widths are multiples of the inputs' root-mean-square distance from
    their mean. That distance grows with the square root of the number of inputs, as Hvarfner, Hellsten and Nardi (2024)
    advise for widths.

    Attributes:
        width: the factor that all the widths share.
        column_width_deviation: the deviation of the logarithm of each column's further factor, whose mean is 0.
        signal: the Matérn kernel's variance.
        linear: the linear trend's variance.
        noise: the noise variance. Its prior keeps a few labels from driving it to zero.
        gaps: the variance that a missing input adds to its row, as a multiple of what that input would explain.
        earlier_linear: the variance of the weights on what earlier tasks predict.
        earlier_signal: the variance of the Matérn kernel in the average of those predictions.
        extra_category_width: what is added to (the shared factor × the column's factor) for a categorical column.
    """

    width: tuple[float, float] = (0.2, 0.7)
    column_width_deviation: float = 0.8
    signal: tuple[float, float] = (0.0, 1.5)
    linear: tuple[float, float] = (-0.5, 1.5)
    noise: tuple[float, float] = (-3.0, 2.0)
    gaps: tuple[float, float] = (0.5, 1.5)
    earlier_linear: tuple[float, float] = (0.0, 1.5)
    earlier_signal: tuple[float, float] = (-1.0, 1.5)
    extra_category_width: float = 0.0

    def for_known_noise(self, deviation: float) -> "Hyperprior":
        """Return a prior that expects little noise beyond `deviation`, the known noise / the labels' deviation."""
        if deviation == 0:  # Exact labels get about the least noise that float64 can factor.
            return self._replace(noise=(-22.0, 2.0))
        usual_log_noise, _ = self.noise
        # The further noise's median is at most 1/e of the known variance.
        return self._replace(noise=(min(usual_log_noise, 2 * math.log(deviation) - 1), 2.5))

    def for_rare_good_runs(self, rarity: float) -> "Hyperprior":
        """Return a prior with less noise and longer categorical widths, the more so as `rarity` goes from 0 to 1.

        `rarity` is the labels' skewness towards good values, clipped to [0, 1], times the share of categorical inputs.
        """
        log_mean, log_deviation = self.noise
        noise = log_mean - 3 * rarity, log_deviation - rarity
        return self._replace(noise=noise, extra_category_width=max(self.extra_category_width, rarity))


#: The prior for a search of a Space. It has short widths and almost no linear trend, since extrapolation would send the
#: picks to the corners. Categorical columns get long widths, so that what is learnt at one level carries over.
SPACE_PRIOR = Hyperprior(width=(-0.4, 0.7), column_width_deviation=0.5, linear=(-6.0, 1.0), extra_category_width=1.0)
#: The prior for the model of failed runs. It expects much noise, so that an isolated failure is explained as noise, and
#: only a region of failures as signal.
FAILURE_PRIOR = Hyperprior(noise=(-1.0, 1.0))
#: The deviation of the normal prior on the strength of the labels' warp (see warp.py). At a strength of 2, the warp is
#: seven times as steep at one end of the labels' range as at the other.
WARP_DEVIATION = 2.0
#: The most columns that are treated as unrelated measurements, each with its own unit and width. More columns may be an
#: embedding, so they may share a unit, and the prior holds their widths closer together.
FEW_COLUMNS = 32
#: The most rows that a Gaussian process is tuned on, which takes cubic time. The more often tuning happens, the fewer
#: it gets: `fit` is called once, `suggest` on a pool in each round, and a search of a Space at each trial.
FIT_TUNING_ROWS = 1280
POOL_TUNING_ROWS = 384
SPACE_TUNING_ROWS = 256
#: The size of the random sample from which exact copies are removed before tuning. It leaves enough rows to tune on,
#: unless nearly all are copies.
DEDUPLICATED_ROWS = 20_480
#: Tuning stops after IDLE_STEPS steps in a row that each raise the log posterior by less than LEAST_GAIN nats per
#: label. It then seldom ends more than a few nats short of the optimum.
LEAST_GAIN = 5e-4
IDLE_STEPS = 2
#: The most L-BFGS-B steps from one start. It usually takes 15 to 40, so this only ends a very slow descent.
MOST_STEPS = 60
#: LEAST_GAIN is multiplied by the number of labels, counted as at least this many per input column. A few labels say
#: little about many widths, so a tighter tolerance would be wasted.
LABELS_PER_WIDTH = 3
#: The most labels for which tuning descends from two of its usual starts, and not one. With so few, the evidence often
#: has one peak for much noise and another for little.
AMBIGUOUS_LABELS = 128
#: The usual starts of tuning, in deviations from the priors' means: the priors' mode, low noise, and a strong linear
#: trend with still less noise. There are several since the evidence may have several peaks.
TUNING_STARTS: tuple[dict[str, float], ...] = ({}, {"noise": -2.0}, {"noise": -4.0, "linear": 3.0})
#: In a search, one tuning row in this many is reserved for the upper half of the labels' range, and as many for the
#: lower. Its labels crowd near the best, and the few poor ones say most about which inputs matter.
TUNING_ROWS_PER_RESERVED = 8
#: Before any label is informative, the widths are multiplied by min(1, this · n^(−1/d)). That power is the spacing of
#: the n past, pending and new runs on a grid in d inputs. With widths of a few times that spacing, picks spread evenly.
WIDTH_OVER_SPACING = 3
#: Tuning a model that the caller gave stops once several steps in a row each gain fewer nats than this.
CALLERS_MODEL_TOLERANCE = 1e-3
#: The fewest labels that can outweigh the priors. With fewer, tuning warns, and a search follows any earlier tasks.
FEW_LABELS = 5
#: The fewest labels on which a polynomial is tuned. With fewer, the evidence cannot tell signal from noise.
FEWEST_TO_TUNE = 6
#: The least prior variance of a tuned polynomial's weights, as a fraction of the labels' variance, that counts as
#: signal. A model with less would pick the same kind of run again and again.
FAINT_SIGNAL = 0.01
#: The labels' variance divided by the noise variance, for a polynomial whose labels cannot determine the noise.
UNTUNED_SIGNAL_TO_NOISE = 10.0

# Floating-point precision

#: A model that only picks has a noise variance of at least about this · n · ε times its prior variance, for n rows and
#: the machine epsilon ε. Picks tolerate more rounding than predictions do, and a higher floor would blur the
#: differences between the best rows.
PICKS_NOISE_OVER_ROUNDING = 2
#: Float32 is used only if the scales of the inputs and labels are within this factor of 1. Their fourth powers then
#: neither overflow nor underflow.
FLOAT32_RANGE = 1e7

# Calibration
# Predicted variances are multiplied by an *error ratio*: the 95% quantile of (leave-one-out error)² / its predicted
# variance, divided by 1.96². A classifier predicts the mean of each class's 0/1 indicator. Its probabilities are
# softmax(means / temperature), or logistic((mean − threshold) / temperature) where a row may have several classes.

#: The most leave-one-out errors that calibrate the intervals. A thousand fix their 95% quantile to a few percent.
FIT_LEFT_OUT_ROWS = 2048
SUGGEST_LEFT_OUT_ROWS = 1024
#: With n labels, the error ratio is raised to the power min(n / this, 1). Fewer labels than this thus shrink it
#: towards 1, since the 95% quantile rests on under twenty errors. Without that shrinkage, the 95% intervals from a
#: dozen labels cover 89%.
CALIBRATING_ROWS = 400
#: The (a, b) in the factor 1 + a/√n + b·p/n on all variances, which allows for p widths having been tuned on the same n
#: labels. The values are empirical: without the factor, 95% intervals cover under 90% after 25 or 120 labels.
OPTIMISM = (2, 6)
#: The least error ratio that is believed, so that errors of zero cannot shrink the intervals to nothing.
LEAST_ERROR_RATIO = 0.01
#: The (first, last, count) of the grids on which classes are calibrated. The temperatures are evenly spaced in their
#: logarithm. A threshold is needed only where a row may have several classes.
TEMPERATURE_GRID = (1e-3, 3, 80)
THRESHOLD_GRID = (0.2, 0.6, 9)
#: Where a row may have several classes, log(temperature / EXPECTED_TEMPERATURE)² + ((threshold − centre) / scale)² is
#: added to the log loss. THRESHOLD_PRIOR is (centre, scale), with a centre midway between an indicator's 0 and 1.
EXPECTED_TEMPERATURE = 0.1
THRESHOLD_PRIOR = (0.5, 0.1)
#: Where not all labels are factored, about one in this many at most is held out for calibration. They are held out
#: together, so the model that predicts them must keep most of the labels.
LABELS_PER_HELD_OUT = 16
#: The probability that a new row is expected to give its true class, before any error has been seen. With the next
#: constant, it centres the prior on the softmax's temperature.
CLASS_RELIABILITY = 0.98
#: The expected lead of the true class's mean over the runner-up's at a new row, as a fraction of that lead at a
#: labelled row. It is under 1, since a labelled row is helped by its own label.
NEW_CLASS_LEAD = 2 / 3

# Doubtful values
# A *far* label lies well outside the range of the rest, the *ordinary* labels. An *outstanding* one is better than all
# the rest by more than their whole range.

#: The fewest labels among which a slip (a mistyped label) is looked for. Fewer cannot show what is usual.
FEWEST_FOR_A_SLIP = 8
#: At most one label in this many, or a single label, counts as a slip or as outstanding. More are probably real.
LABELS_PER_SLIP = 20
#: Far labels lie beyond a jump in the function, and are not slips, if random rows would crowd as closely in one input
#: with less than this chance.
CROWDING_CHANCE = 0.02
#: A far label at the end of the ordinary labels' linear trend may be real, but only within this many times their range
#: of the median.
SLOPE_REACH = 10
#: The number of nearest neighbours that are checked for another extreme label, which would show a real peak.
PEAK_NEIGHBOURS = 3
#: How far a cap on very bad labels lies beyond the others, as a fraction of their range. The capped labels then stay
#: the worst, but do not set the scale.
CAP_MARGIN = 0.25
#: The fewest ordinary labels that a search needs before it calls another label very bad or outstanding.
FEWEST_OTHERS = 5
#: The noise variance of a label that is taken as exact, as a fraction of the usual one. It is small enough for that
#: label to outweigh hundreds of neighbours.
EXACT_NOISE_SHARE = 1e-4

# Shortlists

#: The size of a shortlist: the rows of a larger pool among which the picks are made. Their joint covariance takes 38
#: MB. With fewer, a batch of 1,000 misses secondary peaks, and the rare rows that are most informative.
SHORTLIST_ROWS = 3072
#: The number of random rows in a search's shortlist. The best rows may be so close together that one pick removes the
#: uncertainty at them all.
RANDOM_SHORTLIST_ROWS = SHORTLIST_ROWS // 16
#: The most picks from one shortlist, so that it has about three rows for each. A larger batch uses several in turn.
PICKS_PER_SHORTLIST = 1024
#: The most pending rows (runs with no label yet) that a Gaussian process observes when it picks from a shortlist, which
#: bounds its Cholesky factor. If there are more, the nearest to the shortlist are used.
MOST_PENDING = 2560
#: The most labels behind the covariance in a search of a large pool. A sample will do, since the covariance mainly
#: keeps the picks apart. The mean uses all the factored labels.
COVARIANCE_ROWS = 512
#: The batch size from which a Gaussian process is padded in advance for later rounds. Such batches would otherwise
#: outgrow the usual padding, and force a new compilation, in every round.
LARGE_BATCH = 128
#: The number of centres in the sketch, the cheap approximation that ranks a whole pool. It predicts at the cost of a
#: Gaussian process with this many labels.
SKETCH_CENTERS = 128
#: The sketch is fitted at twice this many rows, which is several for each centre. Up to half of them are labelled rows,
#: and the rest come from the pool.
SKETCH_ROWS = 512
#: The most features of a linear trend whose weights the sketch refits, which bounds its least squares. Further features
#: keep their exact weights.
SKETCH_FEATURES = 512
#: Of a pool of n rows, the sketch's best max(SCREENED_ROWS, n / SCREENING_FACTOR) are ranked again by the exact mean.
#: That is many times a shortlist, which allows for the sketch's errors.
SCREENED_ROWS = 2**15
SCREENING_FACTOR = 32
#: Under `per_group=`, the rows of a group that are shortlisted first, for each pick that the group may still have. It
#: keeps one good group from filling the shortlist.
ROWS_PER_QUOTA = 4
#: The size of the sample in which rows of uncertain class are sought. It holds enough near every class boundary.
CLASSIFIED_ROWS = 49_152
#: The number of rows of uncertain class that are shortlisted for each pick, so that the picks can lie apart.
UNSURE_PER_PICK = 8
#: The most reference rows in a search for nearest neighbours, which bounds its cost. NEAR_TARGETS is for distances to
#: the caller's targets, and NEAR_ROWS for distances to other rows, such as a shortlist's.
NEAR_TARGETS = 256
NEAR_ROWS = 1024
#: The most rows of `targets=` that are used, so that their covariance with a shortlist fits in memory.
MOST_TARGETS = 2048
#: The fewest rows of a pool for which a constant column counts as fixed on purpose. Fewer may agree by chance.
FEWEST_TO_FIX = 4

# Criteria

#: The most past runs that are considered for the incumbent (the best run so far), which bounds the predictions needed.
#: If there are more, those with the best labels are kept.
MOST_POSSIBLE_INCUMBENTS = 1024
#: The number of picks over which expected improvement's value to beat falls halfway to the best mean among the
#: remaining candidates. If it falls at once, small batches find fewer of the best rows, and a search of a Space ends
#: with about three times the regret.
PATIENCE = 8.0
#: The number of directions along which the hypervolume is estimated, for each optimised output after the first
#: (Zhang and Golovin, 2020).
DIRECTIONS = 64
#: The κ in scores of the form mean + κ · deviation: for picks that follow earlier tasks, and for picks that seek one
#: class. The second is lower, since such a search wants hits now and should explore less.
GUIDED_KAPPA = 1.0
CLASS_SEARCH_KAPPA = 0.5
#: The number of nearest labelled rows whose leave-one-out errors estimate the size of the error at a row. This many
#: estimate it to about 20%.
ERROR_NEIGHBOURS = 12

# Spaces
# A Space has ranges of parameters in place of a pool. Its picks come from an *evolution*: one use of an evolution
# strategy, which mutates the best candidates (the parents) into new ones (the children) for some generations.

#: The variance of the kernel's constant term, as a fraction of the labels' variance, when a search sets the prior mean
#: to the worst label. It is tiny, so that the labels cannot move the mean away from that value.
FIXED_MEAN_VARIANCE = 1e-3
#: The number of random points of a Space from which the inputs' scales are estimated.
SPACE_SAMPLE_ROWS = 1024
#: The quantiles of the past runs that those scales must span too, in case the Space was narrowed after its first runs.
SPANNED_QUANTILES = (0.1, 0.9)
#: The fewest candidates for each pick, among Sobol's points or in a generation, so that large batches have a choice.
CANDIDATES_PER_PICK = 4
#: After n picks, the next evolution supplies max(n // this, 1) more. So the evolutions grow in number only with the
#: logarithm of the batch's size.
PICKS_PER_NEW_PICK = 4
#: The number of evolved runs that are shortlisted for each pick, so that picks can allow for each other.
EVOLVED_PER_PICK = 8
#: The number of candidates that the evolution strategy scores at a time. It is fixed, so that it compiles only once.
POPULATION = 512
#: The number of best runs that the evolution strategy starts from, and mutates in its first generations.
PARENTS = 8
#: The most past runs, from the latest, among which those parents are sought. This bounds the cost of ranking them.
MOST_STARTS = 4 * POPULATION
#: The number of generations. Over this many, the mutations shrink to about a thirtieth of their first size.
GENERATIONS = 8
#: The range of log₁₀ of the step sizes around the first parents. The sizes are log-uniform, from about 0.003 to 0.3 of
#: each parameter's range, so that both near and far runs are tried.
START_LOG_STEPS = (-2.5, -0.5)
#: In generation g, a step size is LARGEST_STEP · STEP_DECAY^g · 10^u of a parameter's range, where u is uniform over
#: LOG_STEP_FACTORS. So each generation tries many sizes, and later ones refine what earlier ones found.
LARGEST_STEP = 0.2
STEP_DECAY = 0.6
LOG_STEP_FACTORS = (-1.5, 0)
#: The fraction of children that step in every numeric parameter. The others step in about MEAN_PARAMETERS_MOVED of
#: them, and keep their parent's other values.
FULL_STEP_SHARE = 0.5
MEAN_PARAMETERS_MOVED = 2
#: The mean number of a child's parameters that jump to a random value. Only a jump can change a level, or bring in a
#: parameter that a sparsity rule has switched off.
JUMPS_PER_CHILD = 0.3
#: The distance from a bound, as a fraction of the range, within which a parameter is moved onto the bound. Otherwise a
#: point just inside would tie with the one on the bound.
AT_BOUND = 1e-4
#: The least difference between evolved picks in at least one parameter, as a fraction of its range. Closer picks would
#: in effect be replicates.
LEAST_SEPARATION = 0.01

# Earlier tasks

#: The most runs, from all earlier tasks together, that their model is conditioned on. Every candidate costs a kernel
#: value for each of them.
EARLIER_ROWS = 2048
#: The most of those runs that their model is tuned on, which takes cubic time.
EARLIER_TUNING_ROWS = 256
#: That model's least noise variance, as a fraction of its prior variance. Its labels are ranks, which are rough anyway,
#: and with this much noise float32 is accurate enough.
EARLIER_LEAST_NOISE = 1e-2
#: The reported trust in a task is the correlation of its predicted means with the new model's, times s / √(s² + this²),
#: where s is the deviation of its means. A task whose means hardly vary taught nothing, so its trust is near 0.
TRUST_SHRINKAGE = 0.1

# Reports

#: The number of joint draws that estimate the *expected gain*, the mean amount by which a batch's best pick beats the
#: incumbent. This many are accurate to a few percent.
GAIN_DRAWS = 2048
#: The most picks, from the first, that enter the expected gain. This bounds the size of their joint covariance.
GAIN_PICKS = 255
#: With discrete inputs, the mean gap between this many best labels estimates how far a new best would exceed the old.
GAIN_TOP_LABELS = 4
#: The most distinct values that a numeric column may have and still count as discrete for that estimate.
FEW_VALUES = 5
#: The most picks, from the first, that are checked for replicates, since the check needs their joint covariance.
REPLICATE_PICKS = 64
#: Two picks count as replicates if the noise variance is over this many times their expected squared difference, since
#: the noise would then hide how they differ.
REPLICATE_NOISE_RATIO = 10
#: The most rows at which an average over the candidates is estimated, so that it costs one small prediction.
AVERAGED_ROWS = 256
