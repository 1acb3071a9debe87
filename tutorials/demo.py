"""Fits a SAAS model to scikit-learn's diabetes data, and optimises qLogNEI on it.

The data is from Efron, Hastie, Johnstone and Tibshirani (2004), "Least Angle Regression".
"""

import time

import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from sklearn.datasets import load_diabetes

import gpnuts

torch.manual_seed(0)
diabetes = load_diabetes(scaled=False)
train_X, train_Y = torch.tensor(diabetes.data[:100]), torch.tensor(diabetes.target[:100, None])
bounds = torch.stack([train_X.amin(0), train_X.amax(0)])
model = gpnuts.SaasGP(train_X, train_Y, input_transform=Normalize(10, bounds=bounds))

start = time.perf_counter()
gpnuts.fit_fully_bayesian(model)
print(f"Fitted in {time.perf_counter() - start:.1f} s. A first run includes compiling.\n")
print(model.hyperposterior.summary())

acquisition = gpnuts.compile_acquisition(qLogNoisyExpectedImprovement(model, train_X))
candidate, value = optimize_acqf(acquisition, bounds, q=1, num_restarts=4, raw_samples=128)
print(f"\nqLogNEI is greatest, at {value:.2f}, for:")
for name, coordinate in zip(diabetes.feature_names, candidate[0], strict=True):
    print(f"  {name:>4} = {coordinate:.4g}")
