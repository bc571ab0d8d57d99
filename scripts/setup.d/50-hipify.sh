# What the translator's name table is generated from, and the extensions that it is tried on.
# Everything is unpacked under $GORNNT_TOOLS/hipify; nothing is installed or run from it but PyTorch's hipify.
needed_by gpuext || return 0

# hipify_sdist NAME==VERSION...
hipify_sdist() {
  local requirement
  for requirement; do
    unpack_sdist "hipify/extensions/${requirement%==*}" "$requirement"
  done
}

hipify_setup() {
  local linux=manylinux2014_x86_64 dir="$GORNNT_TOOLS/hipify" part
  for part in hip libraries systems; do
    once unpack_wheel hipify/bindings "rocm-bindings-$part==10.0.0.0.1.2" $linux 3.11 rocm/bindings/cy
  done
  # The last PyTorch of the first convention. Its macOS wheel has the same headers in a tenth of the size.
  once unpack_wheel hipify/torch-v1 torch==2.10.0 macosx_11_0_arm64 3.11 torch/include/ torch/utils/hipify/
  once python internal/gpuext/toolchain/rocm_headers.py "$dir/torch-v1/torch" "$dir/torch-v1/rocm"
  once hipify_sdist warp-rnnt==0.7.0 fast-rnnt==1.3 torch-scatter==2.1.2 torch-cluster==1.6.3 \
    causal-conv1d==1.7.0 mamba-ssm==2.3.2.post1
  once hipify_sdist gsplat==0.1.11 nerfacc==0.5.3 torchsort==0.1.9
  once hipify_sdist torch-sparse==0.6.18 torch-spline-conv==1.2.2 spatial-correlation-sampler==0.5.0
}
hipify_setup
