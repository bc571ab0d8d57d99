# The frameworks that gornnt.patch is tested with. They move versions of their own, so they have their own
# environment, which sees the base one behind it and so shares its PyTorch.
needed_by frameworks || return 0

# layered_env NAME BEHIND...: makes an environment that sees the packages of these others behind its own.
layered_env() {
  local prefix="$GORNNT_TOOLS/$1" behind site='import sysconfig; print(sysconfig.get_path("purelib"))'
  shift
  python3 -m venv "$prefix"
  for behind; do
    "$GORNNT_TOOLS/$behind/bin/python" -c "$site"
  done >"$("$prefix/bin/python" -c "$site")/base.pth"
}
once layered_env frameworks venv

python_env frameworks torch==2.11.0 torchaudio==2.11.0 transformers==5.17.0 peft==0.22.0 accelerate==1.16.0 \
  'nemo-toolkit[asr]==3.0.0' speechbrain==1.1.2 numba==0.68.1 jiwer==4.0.0 \
  asteroid-filterbanks==0.4.0 configargparse editdistance espnet-tts-frontend==0.0.4 h5py humanfriendly jamo==0.4.1 \
  kaldiio opt-einsum torch-complex typeguard==4.7.0
# ESPnet's pins clash with NeMo's, and it would compile a vocoder. From asteroid on, the above is what its ASR tasks import.
# Its collate function fails its own type check from typeguard 4.8.
python_env frameworks --no-deps espnet==202511

# The newest transformers, and DeepSpeed, whose mere presence changes what transformers and Accelerate import.
once layered_env frameworks-new frameworks venv
python_env frameworks-new torch==2.11.0 transformers==5.27.1 deepspeed==0.20.4 'setuptools>=70'
