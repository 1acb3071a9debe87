"""Fits a model, writes it to model.onnx for predict.js, and prints its own predictions."""

import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize

import gpnuts

torch.manual_seed(0)
temperature, minutes = torch.rand(2, 30, 1, dtype=torch.float64)
train_X = torch.cat([150 + 100 * temperature, 60 * minutes], -1)
train_Y = 50 + 30 * (3 * temperature).sin() * minutes + torch.randn_like(minutes)

model = SingleTaskGP(train_X, train_Y, input_transform=Normalize(2))
gpnuts.fit_fully_bayesian(model, disable_progbar=True)
gpnuts.export_predictor(model, "model.onnx")

points = [[160, 10], [200, 45], [240, 30]]
posterior = model.posterior(torch.tensor(points, dtype=torch.float64))
rows = zip(points, posterior.mixture_mean, posterior.mixture_variance, strict=True)
for point, mean, variance in rows:
    print(f"{point}: {mean.item():.9f} +- {variance.sqrt().item():.9f}")
