# For the tests of `gpuext wheel`, `gpuext elf` and the release: LLVM's OpenMP runtime, an aarch64 linker,
# auditwheel as the peer, and real wheels.
needed_by gpuext || return 0
debian libomp-22-dev binutils-aarch64-linux-gnu unzip
python_env auditwheel auditwheel==6.8.2 patchelf
once "$GORNNT_TOOLS/auditwheel/bin/pip" download -q --disable-pip-version-check --no-deps --only-binary :all: \
  -d "$GORNNT_TOOLS/wheels" numpy==2.4.6 pillow==13.0.0 torchaudio==2.11.0
if [ -n "${GORNNT_SLOW:-}" ]; then # 0.8 GB of wheels, whose audits are compared with real imports
  for requirement in $(awk '/^[a-z]/ { print $1 }' internal/gpuext/wheel/testdata/pypi.txt); do
    once "$GORNNT_TOOLS/auditwheel/bin/pip" download -q --disable-pip-version-check --no-deps --only-binary :all: \
      -d "$GORNNT_TOOLS/pypi" "$requirement"
  done
fi
