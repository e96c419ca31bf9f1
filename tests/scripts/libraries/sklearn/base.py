class BaseEstimator:
    fitted = False

    def _validate_params(self):
        pass


def _fit_context(fit_method):
    def wrapper(estimator, *args, **kwargs):
        if not (fit_method.__name__ == "partial_fit" and estimator.fitted):
            estimator._validate_params()
        estimator.fitted = True
        return fit_method(estimator, *args, **kwargs)

    return wrapper
