# fast-rnnt, which is k2's transducer losses alone, built for the CPU. The tests compare gornnt.k2 with it.
# It goes in a folder of its own, $GORNNT_TOOLS/fast-rnnt/site, which they add to Python's path.
needed_by loss frameworks || return 0
debian g++

# build_fast_rnnt REQUIREMENT TORCH_VERSION. Its own build fetches from GitHub a pybind11 that is too old for PyTorch.
build_fast_rnnt() {
  local source="$GORNNT_TOOLS/fast-rnnt/source" site="$GORNNT_TOOLS/fast-rnnt/site"
  local torch=("$GORNNT_TOOLS"/venv/lib/python3*/site-packages/torch)
  unpack_sdist fast-rnnt/source "$1"
  mkdir -p "$site"
  cp -r "$source/fast_rnnt/python/fast_rnnt" "$site"
  # As one unit, so that PyTorch's headers are compiled once.
  printf '#include "fast_rnnt/%s.cu"\n' csrc/mutual_information_cpu python/csrc/{mutual_information,fast_rnnt} |
    g++ -x c++ - -std=c++17 -O2 -w -shared -fPIC -o "$site/_fast_rnnt.so" \
      -I "$source" -I "$torch/include" -I "$torch/include/torch/csrc/api/include" \
      -I "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
      -L "$torch/lib" -Wl,-rpath,"$torch/lib" -lc10 -ltorch_cpu -ltorch_python
}
once build_fast_rnnt fast-rnnt==1.3 "$(basename "$GORNNT_TOOLS"/venv/lib/python3*/site-packages/torch-*.dist-info)"
