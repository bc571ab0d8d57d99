# The linters, and the packages whose types mypy reads.
needed_by lint || return 0
debian clang-format-22
python_env venv ruff==0.17.8 mypy==2.5.0 types-setuptools types-tqdm hatchling==1.33.0
conda_env lint golangci-lint=2.12.2
if [ -x "$GORNNT_TOOLS/lint/bin/golangci-lint" ]; then
  ln -sf ../lint/bin/golangci-lint "$GORNNT_TOOLS/bin/"
else
  once env GOBIN="$GORNNT_TOOLS/bin" go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.12.2
fi
