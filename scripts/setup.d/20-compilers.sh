# The compilers and headers of both vendors, and for the loss AMD's runtime.
needed_by loss gpuext || return 0
debian g++ clang-22 lld-22 llvm-22 clang-tools-22 hipcc libamdhip64-dev zstd
conda_env cuda cuda-nvcc-impl=12.9.86 cuda-cuobjdump cuda-nvdisasm cuda-cudart-dev cuda-version=12.9
if needed_by loss; then conda_env rocm hip-runtime-amd=6.3.3; fi

# No registry has ROCm's library headers on their own; AMD's TensorFlow wheel carries all of ROCm 6.0's.
rocm=tensorflow/include/external/local_config_rocm/rocm/rocm/include
once unpack_wheel hipify/rocm6 tensorflow-rocm==2.14.0.600 manylinux2014_x86_64 3.10 \
  $rocm/{hip,hipblas,hipblaslt,hipcub,hipfft,hiprand,hipsolver,hipsparse,rccl,rocblas,rocm-core,rocprim,rocrand,roctracer,thrust}/
ln -sfn $rocm "$GORNNT_TOOLS/hipify/rocm6/include"
