"""Variational inference, with the whole step in machine code.

A guide, from `written` or `automatic`, makes a draw as a function of its params and of `noise`.
`objective` turns that into a loss, `staging` compiles it, and `training` runs it in `loop`. `draws`
samples a fitted guide, and tells how good it is.
"""
