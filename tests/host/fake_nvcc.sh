#!/bin/sh
# Prints a version as nvcc does. The release is in the path that it is called by: cuda-RELEASE/bin/nvcc.
release=${0##*/cuda-}
echo "Cuda compilation tools, release ${release%%/*}, V0"
