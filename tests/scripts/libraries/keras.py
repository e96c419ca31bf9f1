"""Stands in for Keras 3.16, whose `JAXTrainer.fit` and `EpochIterator` make these calls in this order."""

import math
from types import SimpleNamespace


class CallbackList:
    def __init__(self, callbacks=None, add_history=False, add_progbar=False, model=None, **params):
        self.callbacks, self.params = callbacks or [], params

    def on_train_begin(self, logs=None):
        pass

    def on_epoch_begin(self, epoch, logs=None):
        pass

    def on_train_batch_end(self, batch, logs=None):
        pass

    def on_epoch_end(self, epoch, logs=None):
        for callback in self.callbacks:
            callback.on_epoch_end(epoch, logs)

    def on_train_end(self, logs=None):
        pass


class Model:
    def __init__(self, layers):
        pass

    def compile(self, optimizer, loss, steps_per_execution=1):
        self.steps_per_execution = steps_per_execution

    def fit(self, x, y, batch_size, epochs=1, verbose="auto", callbacks=None, initial_epoch=0, **validation):
        steps = math.ceil(len(x) / batch_size)
        callbacks = CallbackList(callbacks, verbose=verbose, epochs=epochs, steps=steps, model=self)
        callbacks.on_train_begin()
        for epoch in range(initial_epoch, epochs):
            callbacks.on_epoch_begin(epoch)
            for step in range(0, steps, self.steps_per_execution):
                callbacks.on_train_batch_end(step + self.steps_per_execution - 1, {"loss": 0.0})
            callbacks.on_epoch_end(epoch, {})
        callbacks.on_train_end(logs={})

    def train_on_batch(self, x, y):
        return 0.0


class Sequential(Model):
    pass


callbacks = SimpleNamespace(CallbackList=CallbackList, LambdaCallback=SimpleNamespace)
layers = SimpleNamespace(Dense=int)
