"""The built-in operations by name, in the order of a bare `gpucheck tune`."""

from gpucheck.builtin.conv2d import conv2d
from gpucheck.builtin.knn import knn
from gpucheck.builtin.scale_add import scale_add
from gpucheck.builtin.sgemm import sgemm
from gpucheck.spec.kernel import description_of

BUILTIN = {kernel.name: description_of(kernel) for kernel in (scale_add, sgemm, knn, conv2d)}
