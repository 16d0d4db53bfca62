"""The kernels that `enable` registers for aten's operators."""
