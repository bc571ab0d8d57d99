# For gpuext build: CMake, and pip's CUDA compiler in the version that the tests' PyTorch was built with.
needed_by gpuext || return 0
debian cmake make
python_env cuda13 'nvidia-cuda-nvcc==13.0.*' 'nvidia-nvvm==13.0.*' 'nvidia-cuda-crt==13.0.*' 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-cccl==13.0.*'
# The survey of real extensions builds for gfx1100, which Debian's device libraries predate.
if [ -n "${GORNNT_SLOW:-}" ]; then conda_env rocm-device-libs --no-deps rocm-device-libs=6.4.3; fi
