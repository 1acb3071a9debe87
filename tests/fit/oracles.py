"""What GPyTorch and BoTorch themselves compute on copies that gpnuts has never seen."""

import gpytorch
import numpy as np
import torch
from botorch.models import KroneckerMultiTaskGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.heterogeneous_mtgp import HeterogeneousMTGP
from botorch.posteriors import TransformedPosterior
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import RBFKernelGradGrad as GradGrad

import gpnuts
from gpnuts.world import FlatPotential

SHORT = {"num_samples": 8, "warmup_steps": 12, "num_members": 4, "max_tree_depth": 3}
"""Enough for members that differ, though not for a converged posterior."""

SHORT_IS_FINE = "ignore:.*(not converged|diverged):gpnuts.GPNutsWarning"


def fit(model, **options):
    return gpnuts.fit_fully_bayesian(model, **{"seed": 0, "disable_progbar": True, **options})


def fresh(build):
    torch.manual_seed(0)
    return build()


def raw_values(model, values):
    """Map each of the model's parameters that `values` names to its raw value."""
    raws = {}
    for name, _, constraint in model.named_parameters_and_constraints():
        is_stock = type(constraint) is GreaterThan and constraint.enforced and "noise" in name
        is_stock = is_stock and name.replace("raw_", "") in values
        if is_stock and torch.allclose(constraint.lower_bound.float(), torch.tensor(1e-4).float()):
            constraint.lower_bound.zero_()  # In a fit, this floor follows the data's scale.
    for path, parameter in model.named_parameters():
        owner, _, key = path.rpartition(".")
        name = path.removesuffix(key) + key.removeprefix("raw_")
        if name in values:
            constraint = getattr(model.get_submodule(owner), f"{key}_constraint", None)
            value = values[name].reshape(parameter.shape)
            raws[parameter] = value if constraint is None else constraint.inverse_transform(value)
    return raws


def holding(model, values):
    """Put natural values into an unfitted model."""
    for parameter, raw in raw_values(model, values).items():
        parameter.data = raw.detach().clone()
    return model


def single_draw(model, draw):
    """Put a draw into an unfitted model as a user would: by its setters, where it has them."""
    rest = {}
    for name, value in draw.items():
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        has_setter = getattr(getattr(type(owner), attribute, None), "fset", None)
        if has_setter and not hasattr(owner, f"raw_{attribute}_constraint"):
            setattr(owner, attribute, value)
        else:
            rest[name] = value
    return holding(model, rest)


def log_likelihood(model):
    """The marginal likelihood by `likelihood(model(x))`, with any term that the model adds."""
    inputs = model.train_inputs
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.eval()
    latent = model(*inputs)
    if hasattr(model, "transform_inputs"):
        inputs = [model.transform_inputs(x) for x in inputs]
    marginal = model.likelihood(latent, *inputs)
    log_prob = marginal.log_prob(model.train_targets).sum()
    return log_prob + sum(term.loss(*inputs).sum() for term in model.added_loss_terms())


def log_prior(model):
    return sum(
        prior.log_prob(read(owner)).sum() for _, owner, prior, read, _ in model.named_priors()
    )


def natural_values(world):
    return {node.arguments[0]: world[node] for node in world.latent_nodes}


def expected_value_and_grad(model, layout, point, all_priors_given):
    """Return the potential at `point` from `model`, an unfitted copy, by autograd.

    gpnuts says what the coordinates mean. Unless `all_priors_given`, it also gives the priors.
    """
    position = torch.tensor(point, requires_grad=True)
    potential, world = layout.evaluate(position)
    values = natural_values(world)
    own = log_likelihood(holding(model, values))
    if all_priors_given:
        own = own + log_prior(model)
        total = sum(value.sum() for value in values.values())
        rest = torch.autograd.grad(total, position, create_graph=True)[0].abs().log().sum()
    else:
        data_terms = [node for node in world.observations if node.function.__name__ != "factor"]
        rest = -potential - world.log_prob(data_terms)
    raws = raw_values(model, values)
    slopes = torch.autograd.grad(own, list(raws), materialize_grads=True)
    chained = sum((slope * raw).sum() for slope, raw in zip(slopes, raws.values(), strict=True))
    return -(own + rest).item(), -torch.autograd.grad(chained + rest, position)[0].numpy()


def assert_native_equals_gpytorch(build, all_priors_given=False, count=2):
    model = fresh(build)
    potential, world = gpnuts.compile_potential(model, "native"), gpnuts.to_world(model)
    layout = FlatPotential(world)
    for step in np.random.default_rng(0).normal(0, 0.4, (count, potential.dim)):
        point = layout.flatten(world).numpy() + step
        value, gradient = potential.value_and_grad(point)
        expected = expected_value_and_grad(fresh(build), layout, point, all_priors_given)
        assert np.isfinite(value)
        np.testing.assert_allclose(value, expected[0], rtol=1e-8, atol=1e-8)
        np.testing.assert_allclose(gradient, expected[1], rtol=1e-8, atol=1e-8)
    return potential


def new_points(model):
    """Inputs `[2, 3, d]` between training rows, and any further inputs. Labels stay whole."""
    first, *others = (x.reshape(-1, x.shape[-1]) for x in model.train_inputs)
    is_label = (first == first.round()).all(0)
    chosen = torch.arange(6).view(2, 3) % (len(first) - 1)
    points = first[chosen].where(is_label, 0.7 * first[chosen] + 0.3 * first[chosen + 1])
    if isinstance(model, HeterogeneousMTGP):  # It predicts the first task alone.
        points[..., -1] = 0
    return points, *(x[chosen] for x in others)


def predict(model, inputs, noisy):
    """Return the mean `[..., q, m]` and covariance that an unfitted model predicts."""
    if isinstance(model, KroneckerMultiTaskGP):  # Its own posterior is approximate.
        return moments(GPyTorchModel.posterior(model, *inputs, observation_noise=noisy))
    if isinstance(model, GPyTorchModel):
        return moments(model.posterior(*inputs, observation_noise=noisy))
    # `RBFKernelGradGrad` fails on the blocks that are not square.
    with gpytorch.settings.lazily_evaluate_kernels(not isinstance(model.covar_module, GradGrad)):
        output = model.eval()(*inputs)
    output = model.likelihood(output, *inputs) if noisy else output
    return output.mean.reshape(*output.batch_shape, len(inputs[0]), -1), output.covariance_matrix


def moments(posterior):
    if isinstance(posterior, TransformedPosterior):
        return posterior.mean, posterior.variance
    return posterior.mean, posterior.distribution.covariance_matrix


@torch.no_grad()
def assert_members_equal_copies(model, build):
    """Each member of the fitted `model` predicts what `build()` does with that member's draw."""
    members, inputs = model.hyperposterior.members, new_points(fresh(build))
    assert all(len(value.unique(dim=0)) > 1 for value in members.values() if value.numel())
    data_rank = len(model.batch_shape) - 1
    x = [x.reshape(2, *[1] * data_rank, 3, -1) for x in inputs]
    actual = {
        noisy: moments(model.posterior(x if len(x) > 1 else x[0], observation_noise=noisy))
        for noisy in (False, True)
    }
    for k in range(model.num_mcmc_samples):
        copy = single_draw(fresh(build), {name: value[k] for name, value in members.items()})
        log_likelihood(copy)  # As in any fit, a training pass renews what the modules cache.
        for batch, noisy in enumerate(actual):
            expected = predict(copy, [x[batch] for x in inputs], noisy)
            for ours, theirs in zip(actual[noisy], expected, strict=True):
                ours = ours[batch].select(data_rank, k)
                torch.testing.assert_close(ours, theirs, rtol=1e-8, atol=1e-8)
