"""What runs inside Triton, and a local Triton to run it in."""
