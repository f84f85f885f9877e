"""Uses the cuRAND library that the argument names, and nothing else of CUDA's."""

import ctypes
import sys

curand, generator = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
sys.exit(curand.curandCreateGenerator(ctypes.byref(generator), 101) or curand.curandGenerateSeeds(generator))
