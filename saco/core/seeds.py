"""Disjoint seed ranges, one per purpose, so that no book or weights are evaluated on a seed that produced them."""

EVALUATION_LIMIT = 2**60  # evaluation seeds, including those of users' files, are below this
BOOK_SEEDS = 2**61
TRAINING_SEEDS = 2 * 2**61
CALIBRATION_SEEDS = 3 * 2**61
MAX_BOOK_SEED = 2**16 - 1
_SEEDS_PER_RANGE = 2**40
_RANGES_PER_BOOK = 16
_RETRY_STRIDE = 2**53


class SeedRanges:
    """The first seed of each set of images that building a book generates. Each book `seed` has its own ranges."""

    def __init__(self, seed: int = 0) -> None:
        offset = seed * _RANGES_PER_BOOK * _SEEDS_PER_RANGE

        def get_range_start(index: int) -> int:
            return CALIBRATION_SEEDS + offset + index * _SEEDS_PER_RANGE

        self.collection_start = BOOK_SEEDS + offset
        self.background_starts = [get_range_start(index) for index in range(3)]
        self.train_start = get_range_start(3)
        self.held_out_start = get_range_start(4)
        self.hard_negative_starts = [get_range_start(5), get_range_start(9)]  # of the train and validation splits
        self.editing_start = get_range_start(6)
        self.validation_start = get_range_start(7)
        self.label_comparison_start = get_range_start(8)


def derive_retry_seed(seed: int, attempt: int) -> int:
    """Return another seed with the same purpose as `seed`, far enough away not to collide with consecutive seeds."""
    range_start = seed - seed % EVALUATION_LIMIT
    return range_start + (seed + attempt * _RETRY_STRIDE) % EVALUATION_LIMIT
