"""An exponential moving average, for measurements that drift."""

TIME_CONSTANT = 8  # in samples: each new sample has a weight of 1 / TIME_CONSTANT


class ExponentialMovingAverage:
    """Weights recent samples most, so that the effect of an outlier or a period of high load decays quickly."""

    def __init__(self, initial_value: float) -> None:
        self.value = initial_value

    def add(self, sample: float) -> None:
        self.value += (sample - self.value) / TIME_CONSTANT
