"""A user's module. Its classes are pickled by reference, so they hold no bytecode."""

import tuner as tune
from tuner.schedulers import MedianStoppingRule


class ResultCounter(tune.Callback):
    def __init__(self, label):
        self.label = label
        self.result_count = 0

    def on_trial_result(self, **info):
        self.result_count += 1


class NamedMedianRule(MedianStoppingRule):
    def __init__(self, label):
        super().__init__("training_iteration", grace_period=2, min_samples_required=7, hard_stop=False)
        self.label = label
