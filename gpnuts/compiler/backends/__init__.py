"""The ways to run a function: as it is, or its recording in machine code, Inductor or torch."""
