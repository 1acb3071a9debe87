"""From a torch function to a graph: its forward pass, and autograd's formulas for its parts."""
