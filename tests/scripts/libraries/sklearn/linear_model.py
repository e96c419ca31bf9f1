from sklearn.base import BaseEstimator, _fit_context


class SGDRegressor(BaseEstimator):
    @_fit_context
    def fit(self, x, y):
        return self

    @_fit_context
    def partial_fit(self, x, y):
        return self
