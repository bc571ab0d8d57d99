# What examples/an4, bench and word alignment import, apart from transformers.
needed_by lint loss frameworks || return 0
python_env venv soundfile matplotlib tqdm
python_env venv praatio==6.2.2 pysubs2==1.8.1 rapidfuzz regex soxr
