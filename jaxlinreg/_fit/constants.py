"""This module holds the settings of `fit` and `suggest`, each with its reason. docs/methods.md says how they are used.

The priors on the default model's hyperparameters are the defaults of `Hyperprior`.
"""

import math
from typing import NamedTuple

# Limits on size

#: `fit` factors this many labelled rows at most, which takes a few seconds. The time grows with their cube.
MAX_CENTERS = 6144
#: The mean of more labels is solved for in steps, whose time grows with their square. Half this many take minutes.
MAX_LABELS = 200_000
#: `suggest` is called in every round, so it factors fewer. This holds five batches of 1,000.
PROCESS_ROWS = 5120
#: Each earlier task adds a feature whose weight the new labels must set.
MAX_TASKS = 32
#: A Space's picks come from an evolution strategy, which costs far more for each pick than a pool does.
MAX_RUNS = 4096

# Tuning


class Hyperprior(NamedTuple):
    """Log-normal priors on the default model's hyperparameters. Each pair is the logarithm's (mean, deviation).

    Variances are multiples of the labels' variance. Widths are multiples of the rows' radius, which grows with the root
    of the number of inputs, as Hvarfner, Hellsten and Nardi (2024) advise for widths.

    Attributes:
        width: the factor that all the widths share.
        column_width_deviation: the deviation of the logarithm of each column's further factor, whose mean is 0.
        signal: the Matérn kernel's variance.
        linear: the linear trend's variance.
        noise: the noise variance. Its prior keeps a few labels from driving it to zero.
        gaps: the variance that a missing input adds to its row, as a multiple of what that input would explain.
        earlier_linear: the variance of the weights on what earlier tasks predict.
        earlier_signal: the variance of the Matérn kernel in the average of those predictions.
        extra_category_width: a constant that is added to each category's width.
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
        """Return a prior that expects little noise beyond the known `deviation`, which is a share of the labels'."""
        if deviation == 0:  # Exact labels get about the least noise that float64 can factor.
            return self._replace(noise=(-22.0, 2.0))
        return self._replace(noise=(min(self.noise[0], 2 * math.log(deviation) - 1), 2.5))

    def for_rare_good_runs(self, rarity: float) -> "Hyperprior":
        """Return a prior with less noise and longer widths for categories, the more so as `rarity` goes from 0 to 1."""
        noise = self.noise[0] - 3 * rarity, self.noise[1] - rarity
        return self._replace(noise=noise, extra_category_width=max(self.extra_category_width, rarity))


#: Where a search may go anywhere, a trend or a long width would send it to the corners. Its categories are broad, so
#: that what is learnt at one level is tried at the others.
SPACE_PRIOR = Hyperprior(width=(-0.4, 0.7), column_width_deviation=0.5, linear=(-6.0, 1.0), extra_category_width=1.0)
#: The model of failures expects much noise: a stray failure is its noise, and a region of them its signal.
FAILURE_PRIOR = Hyperprior(noise=(-1.0, 1.0))
#: The strength of the labels' warp has a normal prior of this deviation. A strength of 2 makes one end of their range
#: seven times as steep as the other.
WARP_DEVIATION = 2.0
#: Up to this many columns are taken for measurements, each with its own unit and width. More may be an embedding.
FEW_COLUMNS = 32
#: Tuning takes time in the cube of its rows. `fit` is called once, `suggest` in each round, and a Space at each trial.
FIT_TUNING_ROWS = 1280
POOL_TUNING_ROWS = 384
SPACE_TUNING_ROWS = 256
#: Exact copies are looked for among this many rows, which leaves enough to tune on unless nearly all are copies.
DEDUPLICATED_ROWS = 20_480
#: Tuning stops after two steps in a row that each gain fewer nats than this for each label. That is seldom more than
#: a few nats short of the optimum.
LEAST_GAIN = 5e-4
IDLE_STEPS = 2
#: A descent takes 15 to 40 steps, so this only ends one that crawls.
MOST_STEPS = 60
#: With many inputs the tolerance is that of this many labels for each, since few labels say little about many widths.
LABELS_PER_WIDTH = 3
#: Up to this many labels, the evidence often has one peak for much noise and another for little, so tuning makes two
#: descents.
AMBIGUOUS_LABELS = 128
#: With fewer labels, the priors outweigh them. A warning says so, and a search goes by any earlier tasks.
FEW_LABELS = 5
#: With fewer labels, the evidence of a polynomial alone cannot tell signal from noise.
FEWEST_TO_TUNE = 6
#: A polynomial whose prior has less than this share of the labels' variance has found no signal.
FAINT_SIGNAL = 0.01

# Precision

#: Rounding moves a mean by about n / 4 units of the prior variance's last place, over the noise's deviation. With a
#: noise variance of this many times n such units, that is a twenty-fourth of the deviation.
NOISE_OVER_ROUNDING = 6
#: Picks bear more rounding than predictions do, and a higher floor would blur the best rows.
PICKS_NOISE_OVER_ROUNDING = 2
#: Float32 can carry squares of squares, and their rounding, of sizes within this factor of 1.
FLOAT32_RANGE = 1e7

# Calibration

#: This many leave-one-out errors set the intervals. A thousand fix their 95% quantile to a few percent.
FIT_LEFT_OUT_ROWS = 2048
SUGGEST_LEFT_OUT_ROWS = 1024
#: From this many labels on, their errors alone say how wide the intervals are. Before that the model has a say, since
#: the 95% quantile rests on fewer than twenty errors. By their errors alone, a dozen labels' intervals cover 89%.
CALIBRATING_ROWS = 400
#: Variances grow by 1 + a/√n + b·p/n, since p widths were tuned on the same n labels. These are a and b. They are
#: empirical: without them, 95% intervals cover under 90% after 25 or 120 labels.
OPTIMISM = (2, 6)
#: Before any error is seen, a new row is expected to give its true class this probability. That class is expected to
#: lead the next by this share of its lead at a labelled row.
CLASS_RELIABILITY = 0.98
NEW_CLASS_LEAD = 2 / 3

# Doubtful values

#: A slip, which is a mistyped label, needs this many labels to stand out from.
FEWEST_FOR_A_SLIP = 8
#: At most one label in this many is a slip. More than that are data.
LABELS_PER_SLIP = 20
#: A true peak has a high label among this many nearest neighbours.
PEAK_NEIGHBOURS = 3
#: In a search, a very bad or an outstanding label needs this many others to stand out from.
FEWEST_OTHERS = 5
#: A label that is taken as exact has this share of the usual noise variance, and so outweighs hundreds of neighbours.
EXACT_NOISE_SHARE = 1e-4

# Shortlists

#: The picks are made among this many rows of a larger pool, whose joint covariance takes 38 MB. With fewer, a batch of
#: 1,000 misses second peaks, and the rare rows that teach most.
SHORTLIST_ROWS = 3072
#: This many rows of a search's shortlist are random, since the best may lie so close that one pick settles them all.
RANDOM_SHORTLIST_ROWS = SHORTLIST_ROWS // 16
#: A larger batch is made from several shortlists in turn, so that each has about three rows for each pick.
PICKS_PER_SHORTLIST = 1024
#: Of more pending rows than this, only those nearest to the shortlist count, which bounds the factor's size.
MOST_PENDING = 2560
#: A search's covariance only keeps its picks apart, so it rests on this many labels. The mean rests on them all.
COVARIANCE_ROWS = 512
#: From this many picks on, a campaign would outgrow a process's padding in each round, so rows are reserved for it.
LARGE_BATCH = 128
#: The sketch has this many centres, and so costs what a process of this many labels does.
SKETCH_CENTERS = 128
#: It is fitted at this many labelled rows and as many of the pool's, which is several for each coefficient.
SKETCH_ROWS = 512
#: Of a linear trend with very many features, it fits only this many again. The others keep their exact weights.
SKETCH_FEATURES = 512
#: The exact mean ranks the rows that the sketch ranks best: this many, or one in this many of a larger pool.
SCREENED_ROWS = 2**15
SCREENED_SHARE = 32
#: Under a quota, a shortlist has this many rows of each group for each pick that it allows.
ROWS_PER_QUOTA = 4
#: Rows of unsure class are sought in a sample of this many, which holds enough near every border.
CLASSIFIED_ROWS = 49_152
#: Each pick gets this many of the rows whose two likeliest classes are closest, so that it can be far from the others.
UNSURE_PER_PICK = 8
#: Distances are to at most this many targets, and this many rows of a shortlist, which bounds the cost of a pass.
NEAR_TARGETS = 256
NEAR_ROWS = 1024
#: Picks learn about this many of the caller's targets at most, so that their covariance with a shortlist fits.
MOST_TARGETS = 2048
#: Fewer rows than this may well agree in a column by chance, so they do not show that the column is held fixed.
FEWEST_TO_FIX = 4

# Criteria

#: Of more runs than this, only those with the best labels can be the incumbent, which bounds the predictions needed.
MOST_POSSIBLE_INCUMBENTS = 1024
#: The value to beat falls half of the way to the best mean that is left in this many picks. With no patience, small
#: batches find fewer of the best rows, and a search of a Space ends with about three times the regret.
PATIENCE = 8.0
#: The hypervolume is estimated along this many directions for each aim after the first (Zhang and Golovin, 2020).
DIRECTIONS = 64
#: This many deviations count beside a guess from earlier tasks, and beside the mean of a class that is sought. A search
#: for a class wants hits now, so it explores less.
GUIDED_KAPPA = 1.0
CLASS_SEARCH_KAPPA = 0.5
#: The errors of this many nearest labels say how large an error to expect at a row, to about a fifth.
ERROR_NEIGHBOURS = 12

# Spaces

#: Picks take all that is far from every run to be as bad as the worst run. The kernel's constant then has this share
#: of the labels' variance, so that the labels cannot move that level.
KNOWN_LEVEL_VARIANCE = 1e-3
#: The model's scales come from this many random runs.
SPACE_SAMPLE_ROWS = 1024
#: The evolution strategy scores this many runs at a time, so that one program serves every step.
POPULATION = 512
#: It starts near this many of the best runs, and its steps shrink to a thirtieth over this many generations.
PARENTS = 8
GENERATIONS = 8
#: A run within this share of a bound moves onto it, or the two would tie.
AT_BOUND = 1e-4
#: The runs of a batch differ by this share of some range, since closer ones would be replicates.
LEAST_SEPARATION = 0.01

# Earlier tasks

#: Their model rests on a sample of this many runs in all, since every candidate is compared with each.
EARLIER_ROWS = 2048
EARLIER_TUNING_ROWS = 256
#: Ranks are rough, and with this much noise float32 can carry their model.
EARLIER_LEAST_NOISE = 1e-2

# Reports

#: The expected gain is the mean over this many joint draws, which is exact to a few percent, at so many first picks.
GAIN_DRAWS = 2048
GAIN_PICKS = 255
#: Where inputs are categories, a record passes the best label by about the mean gap between this many best labels.
GAIN_TOP_LABELS = 4
#: A number with this few values counts as a category there.
FEW_VALUES = 5
#: Only this many first picks are checked for replicates, since that needs their joint covariance.
REPLICATE_PICKS = 64
#: An average over the candidates is taken at this many rows, which costs one small prediction.
AVERAGED_ROWS = 256
