"""A plain recursive NUTS, with a dense mass matrix and points kept in time order."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Point(NamedTuple):
    position: np.ndarray
    momentum: np.ndarray
    value: float
    energy: float


@dataclass
class Tree:
    earliest: Point
    latest: Point
    draw: Point
    log_weight: float


class RecursiveNuts:
    def __init__(self, target, root, rng):
        self.target, self.root, self.rng = target, root, rng

    def transition(self, position, step_size, max_depth):
        """Return the next position and its statistics."""
        self.step = step_size * self.rng.uniform(0.9, 1.1)
        momentum = np.linalg.solve(self.root.T, self.rng.standard_normal(len(position)))
        self.start = self.point(position, momentum)
        self.acceptances, self.diverging = [], False
        tree, direction, depth, turned = Tree(self.start, self.start, self.start, 0.0), 1, 0, False
        while depth < max_depth and not turned:
            direction *= -1 if self.rng.random() < 0.5 else 1
            extension = self.build(tree, direction, depth)
            depth += 1
            if extension is None:
                break
            tree, turned = self.merge(tree, extension, direction, favour_new=True)
        return tree.draw.position, {
            "lp": -tree.draw.value,
            "energy": tree.draw.energy,
            "step_size": self.step,
            "tree_depth": depth,
            "n_steps": len(self.acceptances),
            "acceptance_rate": np.mean(self.acceptances),
            "diverging": self.diverging,
        }

    def build(self, neighbour, direction, depth):
        """The `2 ** depth` points next to a tree, or None if they diverge or turn."""
        if depth == 0:
            edge = neighbour.latest if direction > 0 else neighbour.earliest
            point = self.leapfrog(edge, direction * self.step)
            error = point.energy - self.start.energy
            self.diverging = not error <= 1000
            self.acceptances.append(0.0 if self.diverging else np.exp(min(0.0, -error)))
            return None if self.diverging else Tree(point, point, point, -error)
        near = self.build(neighbour, direction, depth - 1)
        far = near and self.build(near, direction, depth - 1)
        if far is None:
            return None
        tree, turned = self.merge(near, far, direction, favour_new=False)
        return None if turned else tree

    def merge(self, old, new, direction, favour_new):
        log_weight = np.logaddexp(old.log_weight, new.log_weight)
        log_chance = new.log_weight - (old.log_weight if favour_new else log_weight)
        draw = new.draw if np.log(self.rng.random()) < log_chance else old.draw
        left, right = (old, new) if direction > 0 else (new, old)
        spans = [
            (left.earliest, right.latest),
            (left.earliest, right.earliest),
            (left.latest, right.latest),
        ]
        turned = any(
            (b.position - a.position) @ end.momentum < 0 for a, b in spans for end in (a, b)
        )
        return Tree(left.earliest, right.latest, draw, log_weight), turned

    def leapfrog(self, point, step):
        momentum = point.momentum - step / 2 * self.target.value_and_grad(point.position)[1]
        position = point.position + step * self.root @ self.root.T @ momentum
        return self.point(position, momentum - step / 2 * self.target.value_and_grad(position)[1])

    def point(self, position, momentum):
        value = self.target.value_and_grad(position)[0]
        return Point(position, momentum, value, value + np.sum((self.root.T @ momentum) ** 2) / 2)
